#include <fusel/io/detail/file.h>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

namespace fusel {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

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
  for (const fs::path& other : fs::directory_iterator(folder_of(path), ignored)) {
    const std::string name = other.filename();
    if (!name.starts_with(partial_prefix(path)) || !name.ends_with(partial_suffix)) continue;
    const int file = open(other.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    if (flock(file, LOCK_EX | LOCK_NB) == 0) fs::remove(other, ignored);
    close(file);
  }
}

}  // namespace

Descriptor::Descriptor(const fs::path& path, int flags, fs::path shown)
    : shown_(std::move(shown)), number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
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

FileStamp::FileStamp(const fs::path& path, const struct stat& status)
    : path_(fs::absolute(path)), status_(status) {}

void FileStamp::require_unchanged() const {
  const auto identity = [](const struct stat& s) { return std::pair(s.st_dev, s.st_ino); };
  const auto version = [](const struct stat& s) {
    return std::tuple(s.st_size, s.st_mtim.tv_sec, s.st_mtim.tv_nsec);
  };
  struct stat now{};
  if (stat(path_.c_str(), &now) == 0 && identity(now) == identity(status_) &&
      version(now) != version(status_))
    fail<FileChanged>("{}: this file has changed since it was opened", path_.native());
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK, path);  // Opening a pipe would block.
  struct stat status{};
  file.require(fstat(file.number(), &status) == 0);
  if (!S_ISREG(status.st_mode)) fail("{}: this is a folder or a pipe, not a file", path.native());
  stamp = {path, status};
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

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)),
      partial_(partial_name(path_)),
      file_(partial_, O_WRONLY | O_CREAT | O_EXCL, path_) {
  file_.lock("file");
  remove_abandoned_partials(path_);
}

OutputFile::~OutputFile() { unlink(partial_.c_str()); }

void OutputFile::append(std::string_view bytes) {
  overwrite(size_, bytes);
  size_ += bytes.size();
}

void OutputFile::overwrite(std::size_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written =
        pwrite(file_.number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    file_.require(written >= 0 || errno == EINTR);
    if (written <= 0) continue;
    bytes.remove_prefix(written);
    offset += written;
  }
}

void OutputFile::sync() const { file_.require(fsync(file_.number()) == 0); }

void OutputFile::commit() {
  sync();
  file_.require(rename(partial_.c_str(), path_.c_str()) == 0);
  // This makes the new name last through a power cut, on the file systems that can.
  fsync(Descriptor(folder_of(path_), O_RDONLY, path_).number());
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  OutputFile file(path);
  file.append(bytes);
  file.commit();
}

bool make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = fs::create_directories(path, error);
  if (error) fail("{}: {}", path.native(), error.message());
  return made;
}

FolderLock::FolderLock(const fs::path& folder)
    : folder_(folder),
      made_(make_folder(folder)),
      descriptor_(folder, O_RDONLY | O_DIRECTORY, folder) {
  descriptor_.lock("folder");
  std::error_code read_only;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (entry.native().ends_with(partial_suffix)) fs::remove_all(entry, read_only);
  }
}

FolderLock::~FolderLock() {
  if (made_) rmdir(folder_.c_str());
}

bool is_model_file(std::string_view name) {
  const bool weights = name.starts_with("model") || name.starts_with("pytorch_model") ||
                       name.starts_with("adapter_model");
  return name == "config.json" || name == "pruning.json" ||
         (weights && (name.ends_with(".safetensors") || name.ends_with(".bin") ||
                      name.ends_with(".index.json")));
}

}  // namespace fusel
