#pragma once

#include <filesystem>
#include <string>

namespace fusel {

/// A JSON file of results. It replaces only an earlier result of its kind, which is one that has
/// all `keys`, and that only with `overwrite`.
class ResultFile {
 public:
  /// Finds out before the work whether the file can be written.
  ResultFile(const std::filesystem::path& path, std::initializer_list<const char*> keys,
             bool overwrite);

  void require_room_for(const std::string& text) const;
  void write(const std::string& text) const;

 private:
  std::filesystem::path path_;
  std::string earlier_;  // This must not be lost.
  bool is_stream_;       // A terminal or a pipe has no content to lose, and cannot be renamed over.
};

}  // namespace fusel
