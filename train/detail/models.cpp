#include <fusel/train/detail/models.h>

namespace fusel::training {

nn::ModelSpec read_config(const fs::path& path) {
  const fs::path file = fs::is_directory(path) ? path / "config.json" : path;
  const Json config = read_object(file);
  try {
    return nn::read_spec(config.dump());
  } catch (const Error& error) {
    fail("{}: {}. Any model can still teach through a cache: see fusel-distill import",
         file.native(), error.what());
  }
}

std::string model_hash(const fs::path& path) {
  if (path.empty()) return "";
  if (!fs::is_directory(path)) return hash_of(read_object(path).dump());
  return hash_of(read_object(path / "config.json").dump() +
                 hash_of(load_safetensors(path).tensors));
}

std::string checksum_of(const data::Source& source) {
  const auto* tokens = std::get_if<data::TokenFile>(&source);
  return tokens != nullptr ? fmt::format("{} in {}", tokens->size(), tokens->checksum())
                           : std::get<data::TeacherCache>(source).checksum();
}

void require_positions(const nn::ModelSpec& model, const char* whose, Int time, Int seq_len) {
  if (time > model.max_positions)
    fail("--seq-len is {}, but the {} has {} positions", seq_len, whose, model.max_positions);
}

nn::ModelSpec new_llama(const StudentOptions& o, Int positions) {
  const Int width = o.width.value_or(512), heads = o.heads.value_or(std::max<Int>(1, width / 64));
  if (heads < 1 || width % (2 * heads) != 0)
    fail("--width {} must be a multiple of twice --heads {}", width, heads);
  // The special tokens are added when the model is saved.
  return nn::read_spec(Json{
      {"model_type", "llama"},
      {"vocab_size", 1 << 24},
      {"num_hidden_layers", o.layers.value_or(6)},
      {"hidden_size", width},
      {"intermediate_size", (width * 8 / 3 + 63) / 64 * 64},
      {"num_attention_heads", heads},
      {"max_position_embeddings", positions},
      {"tie_word_embeddings", true},
      {"bos_token_id", nullptr},
      {"eos_token_id",
       nullptr}}.dump());
}

StateDict weights_of_layers(const StateDict& all, const std::string& list,
                            const std::vector<Int>& layers) {
  StateDict kept;
  for (const auto& [name, x] : all) {
    const std::size_t at = ("." + name).find("." + list + ".");
    if (at == std::string::npos) kept[name] = x;
    const std::size_t number = at + list.size() + 1;
    for (std::size_t i = 0; i < layers.size() && at != std::string::npos; ++i) {
      if (const std::string old = std::to_string(layers[i]);
          name.substr(number).starts_with(old + "."))
        kept[std::string(name).replace(number, old.size(), std::to_string(i))] = x;
    }
  }
  return kept;
}

std::vector<Int> kept_layers(const StudentOptions& o, const nn::ModelSpec& whole) {
  const Int count = std::ssize(whole.layers);
  if (o.layers && *o.layers > count)
    fail("--layers is {}, but {} has {}", *o.layers, o.source, count);
  for (const Int layer : o.keep_layers) {
    if (layer < 0 || layer >= count)
      fail("--keep-layers has {}, but {} has layers 0 to {}", layer, o.source, count - 1);
  }
  return o.layers ? nn::spread_layers(whole, *o.layers) : o.keep_layers;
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
