#include <fusel/train/detail/models.h>

namespace fusel::training {

nn::ModelSpec read_config(const fs::path& path, bool quantized) {
  const fs::path file = fs::is_directory(path) ? path / "config.json" : path;
  const Json config = read_object(file);
  try {
    nn::ModelSpec spec = nn::read_spec(config.dump());
    spec.quantized = quantized;
    return spec;
  } catch (const Error& error) {
    fail(
        "{}: {}. Any model can still be distilled in PyTorch with fusel.hf, or teach through a "
        "cache: see fusel-distill import",
        file.native(), error.what());
  }
}

std::string model_hash(const fs::path& path) {
  if (path.empty()) return "";
  if (!fs::is_directory(path)) return hash_of(read_object(path).dump());
  return hash_of(read_object(path / "config.json").dump() + hash_of(nn::load_weights(path)));
}

std::string checksum_of(const data::Source& source) {
  const auto* tokens = std::get_if<data::TokenFile>(&source);
  return tokens != nullptr ? fmt::format("{} in {}", tokens->size(), tokens->checksum())
                           : std::get<data::TeacherCache>(source).checksum();
}

void require_prompts(const data::TokenFile& file) {
  if (file.documents() > 0) return;
  fail("{}: this is one stream, which has no prompts; make documents with fusel-prepare --data",
       file.name());
}

void require_positions(const nn::ModelSpec& model, const char* whose, Int time, Int seq_len) {
  if (time > model.max_positions)
    fail("--seq-len is {}, but the {} has {} positions", seq_len, whose, model.max_positions);
}

nn::ModelSpec with_vocabulary(const nn::ModelSpec& spec, Int size) {
  if (size == spec.vocab_size) return spec;
  Json config = spec.given;
  config["vocab_size"] = size;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (const Json& id = member(spec.complete, key); id.is_number() && id >= size)
      config[key] = nullptr;
  }
  return nn::read_spec(config.dump());
}

void cut_vocabulary(StateDict& state, const nn::ModelSpec& spec, Int size) {
  for (auto& [name, x] : state) {
    const bool has_ids = name.find(spec.names.embed_tokens + ".weight") != std::string::npos ||
                         name.starts_with("lm_head.weight");
    if (has_ids && x.defined() && x.dim() == 2 && x.size(0) == spec.vocab_size)
      x = narrow(x, 0, 0, size);
  }
}

}  // namespace fusel::training
