#pragma once

#include <fusel/tensor/detail/fail.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>

namespace fusel {

/// A file in memory, read on demand. Writes to the bytes never reach the file.
struct MappedFile {
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view text() const { return {data.get(), size}; }

  std::shared_ptr<char> data;
  std::size_t size = 0;
};

using Append = std::function<void(std::string_view)>;

/// Whatever happens, `path` holds either its old content or all that `fill` appended.
void write_atomically(const std::filesystem::path& path,
                      const std::function<void(const Append&)>& fill);

void make_folder(const std::filesystem::path& path);

/// Runs `work`, and puts `place` before the message of any Error.
template <class F>
auto at_place(const std::string& place, F work) {
  try {
    return work();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  }
}

}  // namespace fusel
