#include <fusel/io/detail/file.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace fusel {
namespace {

class Descriptor {
 public:
  Descriptor(const std::filesystem::path& path, int flags)
      : path_(path), number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    require(number_ >= 0);
  }
  ~Descriptor() { close(number_); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }
  void require(bool succeeded) const {
    if (!succeeded) fail("{}: {}", path_.native(), +std::strerror(errno));
  }

 private:
  std::filesystem::path path_;
  int number_;
};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);  // a pipe would wait for its writer
  struct stat status{};
  file.require(fstat(file.number(), &status) == 0);
  if (!S_ISREG(status.st_mode)) fail("{}: this is a folder or a pipe, not a file", path.native());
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

void write_atomically(const std::filesystem::path& path,
                      const std::function<void(const Append&)>& fill) {
  const std::string partial = path.native() + ".partial";
  try {
    const Descriptor file(partial, O_WRONLY | O_CREAT | O_TRUNC);
    fill([&](std::string_view bytes) {
      while (!bytes.empty()) {
        const ssize_t written = write(file.number(), bytes.data(), bytes.size());
        file.require(written >= 0 || errno == EINTR);
        if (written > 0) bytes.remove_prefix(written);
      }
    });
    file.require(fsync(file.number()) == 0 && rename(partial.c_str(), path.c_str()) == 0);
  } catch (...) {
    unlink(partial.c_str());
    throw;
  }
  // Makes the new name last, on the file systems that can.
  fsync(Descriptor(path.has_parent_path() ? path.parent_path() : ".", O_RDONLY).number());
}

void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail("{}: {}", path.native(), error.message());
}

}  // namespace fusel
