#pragma once

#include <fusel/tensor/detail/fail.h>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <memory>
#include <string_view>

namespace fusel {

/// What a file was like when it was mapped. A mapping shows what others write to the file later.
struct FileStamp {
  /// Throws FileChanged if it has been written to. Another file that is renamed over it does no
  /// harm.
  void require_unchanged() const;

  /// Runs `read` between two checks: the first keeps it off a file that has shrunk, where it would
  /// get SIGBUS, and the second keeps back what it has read of new content.
  template <class F>
  auto guard(F read) const {
    require_unchanged();
    auto found = read();
    require_unchanged();
    return found;
  }

  std::filesystem::path path{};
  struct stat status{};
};

/// A file in memory, read on demand. Writes to the bytes never reach the file.
struct MappedFile {
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view text() const { return {data.get(), size}; }

  std::shared_ptr<char> data;
  std::size_t size = 0;
  FileStamp stamp;
};

/// An open file. A call that fails throws, with the file's name and the cause.
class Descriptor {
 public:
  /// `shown` is the name that the user knows, if that is not `path`.
  Descriptor(std::filesystem::path path, int flags, const std::filesystem::path& shown = {});
  ~Descriptor();
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }
  /// Throws with the cause in errno unless the call succeeded.
  void require(bool succeeded) const;
  /// Keeps other writers out until it is closed. `kind` is "file" or "folder".
  void lock(const char* kind) const;

  void write(std::string_view bytes) const;
  void rewind() const { require(lseek(number_, 0, SEEK_SET) == 0); }
  /// Waits until the disk has the bytes. After this, a full disk cannot lose them.
  void sync() const { require(fsync(number_) == 0); }

 protected:
  std::filesystem::path path_, shown_;
  int number_;
};

/// Work in progress has a hidden name with this ending. Nothing else has, so it is safe to delete.
inline constexpr std::string_view partial_suffix = ".fusel-partial";

/// A file that is written under another name and then renamed. Whatever happens, its path holds
/// either the old content or all of the new, and a reader that has the old one mapped keeps it.
class OutputFile : public Descriptor {
 public:
  /// Also deletes what a killed writer of this path has left.
  explicit OutputFile(const std::filesystem::path& path);
  /// Deletes the file unless it was committed.
  ~OutputFile() { unlink(path_.c_str()); }

  void commit() const;
};

void write_atomically(const std::filesystem::path& path, std::string_view bytes);

/// Returns whether it was missing.
bool make_folder(const std::filesystem::path& path);

/// Makes a folder if it is missing, and keeps other writers out of it while the result lives. It
/// deletes the partial files of a writer that was killed, and in the end a folder that it has made,
/// if that is still empty.
[[nodiscard]] std::shared_ptr<void> lock_folder(const std::filesystem::path& folder);

/// Runs `work`, and puts `place` before the message of any Error.
template <class F>
auto at_place(const std::string& place, F work) {
  try {
    return work();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const FileChanged&) {
    throw;
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  }
}

}  // namespace fusel
