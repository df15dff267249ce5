#include <fusel/io/detail/file.h>
#include <fusel/io/detail/json.h>
#include <fusel/io/result_file.h>

namespace fusel {

ResultFile::ResultFile(const std::filesystem::path& path, std::initializer_list<const char*> keys,
                       bool overwrite)
    : path_(path) {
  std::error_code absent;
  is_stream_ = std::filesystem::is_other(path, absent) || path.native().starts_with("/dev/std");
  if (is_stream_) return;
  if (std::filesystem::exists(path, absent)) {
    const MappedFile old(path);
    const Json earlier = Json::parse(old.text(), nullptr, false);
    if (old.size > 0 &&
        !std::ranges::all_of(keys, [&](const char* key) { return earlier.contains(key); }))
      fail("{}: --json would overwrite a file that this command did not write", path.native());
    if (!overwrite) earlier_ = old.text();
    path_ = std::filesystem::canonical(path);  // A link should stay a link.
  }
  at_place("cannot write", [&] { const OutputFile trial(path_); });
}

void ResultFile::require_room_for(const std::string& text) const {
  if (earlier_.empty() || earlier_ == text) return;
  fail("{}: this file has other results; pass --overwrite", path_.native());
}

void ResultFile::write(const std::string& text) const {
  require_room_for(text);
  if (text == earlier_) return;
  if (!is_stream_) return write_atomically(path_, text);
  at_place("cannot write", [&] { Descriptor(path_, O_WRONLY | O_APPEND).write(text); });
}

}  // namespace fusel
