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

}  // namespace fusel::training
