#pragma once

#include <fusel/io/detail/file.h>
#include <fusel/io/detail/json.h>

#include <cstring>
#include <fstream>

namespace flags {

/// The file that a --json flag names. It may replace only an earlier result of the same program,
/// and only with --overwrite.
class ResultFile {
 public:
  /// Finds out before the work whether the file can be written. An earlier result has all `keys`.
  ResultFile(const std::filesystem::path& path, std::initializer_list<const char*> keys,
             bool overwrite)
      : path_(path) {
    namespace fs = std::filesystem;
    std::error_code absent;
    is_stream_ = fs::is_other(path, absent) || path.native().starts_with("/dev/std");
    if (is_stream_) return;
    if (fs::exists(path, absent)) {
      const fusel::MappedFile old(path);
      const auto earlier = fusel::Json::parse(old.text(), nullptr, false);
      if (old.size > 0 &&
          !std::ranges::all_of(keys, [&](const char* key) { return earlier.contains(key); }))
        fusel::fail("{}: --json would overwrite a file that this command did not write",
                    path.native());
      if (!overwrite) earlier_ = old.text();
      path_ = fs::canonical(path);  // A link should stay a link.
    }
    fusel::at_place("cannot write", [&] { const fusel::OutputFile trial(path_); });
  }

  void require_room_for(const std::string& text) const {
    if (earlier_.empty() || earlier_ == text) return;
    fusel::fail("{}: this file has other results; pass --overwrite", path_.native());
  }

  void write(const std::string& text) const {
    require_room_for(text);
    if (text == earlier_) return;
    if (!is_stream_) return fusel::write_atomically(path_, text);
    if (!(std::ofstream(path_, std::ios::app) << text << std::flush))
      fusel::fail("cannot write: {}: {}", path_.native(), +std::strerror(errno));
  }

 private:
  std::filesystem::path path_;
  std::string earlier_;  // This must not be lost.
  bool is_stream_;       // A terminal or a pipe has no content to lose, and cannot be renamed over.
};

}  // namespace flags
