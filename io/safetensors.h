#pragma once

#include <fusel/tensor/tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace fusel {

using StateDict = std::map<std::string, Tensor>;

/// The content of some small files, by name.
using Files = std::map<std::string, std::string>;

struct Safetensors {
  /// A tensor of a dtype that fusel lacks, such as U8, is listed but undefined.
  StateDict tensors{};
  std::map<std::string, std::string> metadata{};
  StateDict e4m3{};  ///< Loading gives the bytes of each F8_E4M3 tensor here, typed as booleans.
};

/// Reads a .safetensors file, the shards that an .index.json lists, or whichever of the two a
/// Hugging Face folder has. The tensors are on the CPU and mapped, so only what is used is read;
/// writing to them does not change the file. A checkpoint or a cache's shard has a checksum, and so
/// is read whole and refused if it is damaged.
Safetensors load_safetensors(const std::filesystem::path& path);

/// Takes tensors of any device and strides. The file is replaced whole or not at all.
void save_safetensors(const std::filesystem::path& path, const Safetensors& content);

}  // namespace fusel
