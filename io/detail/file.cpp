#include <fusel/io/detail/file.h>

#include <sys/file.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <random>

namespace fusel {
namespace {

namespace fs = std::filesystem;

std::string partial_prefix(const fs::path& path) {
  return fmt::format(".{}.", path.filename().native().substr(0, 100));
}

fs::path partial_name(const fs::path& path) {
  return path.parent_path() /
         fmt::format("{}{:08x}{}", partial_prefix(path), std::random_device()(), partial_suffix);
}

/// A writer that is alive holds a lock on its file.
void remove_abandoned_partials(const fs::path& path) {
  std::error_code ignored;
  for (const fs::path& other : fs::directory_iterator(fs::absolute(path).parent_path(), ignored)) {
    const std::string name = other.filename();
    if (!name.starts_with(partial_prefix(path)) || !name.ends_with(partial_suffix)) continue;
    const int file = open(other.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    if (flock(file, LOCK_EX | LOCK_NB) == 0) fs::remove(other, ignored);
    close(file);
  }
}

}  // namespace

Descriptor::Descriptor(fs::path path, int flags, const fs::path& shown)
    : path_(std::move(path)),
      shown_(shown.empty() ? path_ : shown),
      number_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  require(number_ >= 0);
}

Descriptor::~Descriptor() { close(number_); }

void Descriptor::require(bool succeeded) const {
  if (!succeeded) fail("{}: {}", shown_.native(), +std::strerror(errno));
}

void Descriptor::lock(const char* kind) const {
  // Some network file systems have no locks, and must still be usable.
  if (flock(number_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("{}: another run is writing to this {}", shown_.native(), kind);
}

void Descriptor::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(number_, bytes.data(), bytes.size());
    require(written >= 0 || errno == EINTR);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void FileStamp::require_unchanged() const {
  const auto identity = [](const struct stat& s) { return std::pair(s.st_dev, s.st_ino); };
  const auto version = [](const struct stat& s) {
    return std::tuple(s.st_size, s.st_mtim.tv_sec, s.st_mtim.tv_nsec);
  };
  struct stat now{};
  if (stat(path.c_str(), &now) == 0 && identity(now) == identity(status) &&
      version(now) != version(status))
    fail<FileChanged>("{}: this file has changed since it was opened", path.native());
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);  // Opening a pipe would block.
  struct stat status{};
  file.require(fstat(file.number(), &status) == 0);
  if (!S_ISREG(status.st_mode)) fail("{}: this is a folder or a pipe, not a file", path.native());
  stamp = {fs::absolute(path), status};
  size = status.st_size;
  if (size == 0) return;
  void* mapped =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.number(), 0);
  file.require(mapped != MAP_FAILED);
  data = {static_cast<char*>(mapped), [size = size](char* bytes) { munmap(bytes, size); }};
  if (text().starts_with("version https://git-lfs")) {
    fail("{}: this is a Git LFS pointer, not the file itself; run git lfs pull", path.native());
  }
}

OutputFile::OutputFile(const fs::path& path)
    : Descriptor(partial_name(path), O_WRONLY | O_CREAT | O_EXCL, path) {
  lock("file");
  remove_abandoned_partials(path);
}

void OutputFile::commit() const {
  sync();
  require(rename(path_.c_str(), shown_.c_str()) == 0);
  // This makes the new name last through a power cut, on the file systems that can.
  fsync(Descriptor(fs::absolute(shown_).parent_path(), O_RDONLY, shown_).number());
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  const OutputFile file(path);
  file.write(bytes);
  file.commit();
}

bool make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = fs::create_directories(path, error);
  if (error) fail("{}: {}", path.native(), error.message());
  return made;
}

std::shared_ptr<void> lock_folder(const fs::path& folder) {
  const bool made = make_folder(folder);
  const auto held = std::make_shared<Descriptor>(folder, O_RDONLY | O_DIRECTORY);
  held->lock("folder");
  std::error_code read_only;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (entry.native().ends_with(partial_suffix)) fs::remove_all(entry, read_only);
  }
  if (!made) return held;
  return {held.get(), [held, folder](void*) { rmdir(folder.c_str()); }};
}

}  // namespace fusel
