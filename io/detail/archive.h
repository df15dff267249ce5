#pragma once
// The container of caches and checkpoints: a safetensors file with a checksum, which may carry
// small files beside its tensors. docs/formats.md has the layout.

#include <fusel/io/detail/file.h>
#include <fusel/io/safetensors.h>

namespace fusel {

struct Archive : Safetensors {
  Files files{};
  /// The other tensors of U8, a dtype that fusel lacks. Only loading looks at these.
  Files bytes{};
  /// Loading sets this, for a file that stores none too. It does not depend on the tensors' order.
  std::string checksum{};
  FileStamp stamp{};  ///< Loading sets this too.
};

enum class Verify : std::uint8_t {
  /// Computes the checksum, and throws if the file stores another.
  always,
  /// The same, but a file that stores no checksum is not read.
  if_stored,
  /// Reads only the header, and leaves out the carried files.
  never,
};

Archive load_archive(const std::filesystem::path& path, Verify verify = Verify::always);

/// The caller commits the file.
void write_archive(const OutputFile& file, const Archive& content);

/// XXH3 with 64 bits, as 16 hexadecimal digits.
std::string hash_of(std::string_view bytes);
/// A hash of the tensors' names, types, shapes and elements.
std::string hash_of(const StateDict& tensors);

}  // namespace fusel
