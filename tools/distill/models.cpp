#include "models.h"

#include <fusel/io/detail/archive.h>
#include <fusel/io/detail/hash.h>

namespace distill {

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

std::string model_hash(const fs::path& folder) {
  return hash_of(read_object(folder / "config.json").dump() +
                 hash_of(load_safetensors(folder).tensors));
}

std::string sampled_hash(const fs::path& path, std::optional<int> token_bits) {
  std::vector<fs::path> files{path};
  const bool folder = fs::is_directory(path);
  if (folder) {
    files.clear();
    for (const fs::path& file : fs::directory_iterator(path)) {
      if (file.extension() == ".safetensors" || file.filename() == "config.json")
        files.push_back(file);
    }
    std::ranges::sort(files);
  }
  std::uint64_t hash = 0xcbf29ce484222325;  // This is FNV-1a.
  const auto mix = [&](std::uint64_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (const fs::path& name : files) {
    if (!fs::is_regular_file(name)) continue;
    const MappedFile file(name);
    // The same text, prepared again today, has notes where its header had zeros.
    if (!folder && file.size >= 1024 &&
        file.text().substr(256).starts_with(R"({"format": "fusel-tokens")"))
      std::fill_n(file.data.get() + 256, 768, 0);
    mix(file.size);
    constexpr std::size_t sample = 4096;
    for (std::size_t at = 0; at < file.size; at += std::max(sample, folder ? file.size / 256 : 0)) {
      for (const char byte : file.text().substr(at, sample)) mix(static_cast<unsigned char>(byte));
    }
  }
  if (token_bits && *token_bits > 16)
    mix(*token_bits);  // Bare ids were always read as 16 bits then.
  return fmt::format("{:016x}", hash);
}

void require_positions(const nn::ModelSpec& model, const char* whose, Int time, const Settings& s) {
  if (time > model.max_positions)
    fail("--seq-len is {}, but the {} has {} positions", s.seq_len, whose, model.max_positions);
}

double inference_bytes_per_token(const nn::ModelSpec& model, DType dtype) {
  return 2 * model.activations_per_token() / static_cast<double>(model.layers.size()) *
         size_of(dtype);
}

double memory_budget(Device device) {
  // Other programs share the host's memory, and on a GPU the libraries need some.
  return (device.is_cpu() ? 0.5 : 0.9) * static_cast<double>(available_memory(device));
}

void plan_inference(const std::vector<nn::ModelSpec>& models, const data::TokenFile& source,
                    Settings& s) {
  const Int most_tokens = s.max_tokens.value_or(INT64_MAX);
  Int seq_len = data::default_seq_len(source, most_tokens);
  double weights = 0, widest = 0;
  for (const nn::ModelSpec& model : models) {
    seq_len = std::min(seq_len, model.max_positions);
    weights += model.parameter_count();
    widest = std::max(widest, inference_bytes_per_token(model, s.dtype));
  }
  s.flags.choose(s.seq_len, seq_len);
  const double fitting = (memory_budget(s.device) - weights * size_of(s.dtype)) / widest;
  const auto tokens = static_cast<Int>(std::clamp<double>(fitting, 1, default_step_tokens));
  s.flags.choose(s.batch, std::max<Int>(1, tokens / s.seq_len));
  const auto at_once =
      static_cast<double>(std::min({s.batch * s.seq_len, most_tokens, source.size()}));
  require_memory(s.device, weights * size_of(s.dtype) + widest / 4 * at_once,
                 fmt::format("running {:.3g} parameters on --batch {} × --seq-len {}", weights,
                             s.batch, s.seq_len));
}

void with_memory_advice(const std::function<void()>& work, const char* advice) {
  try {
    work();
  } catch (const OutOfMemory& error) {
    fail<OutOfMemory>("{}; {}", error.what(), advice);
  }
}

}  // namespace distill
