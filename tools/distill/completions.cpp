#include "completions.h"

#include <fcntl.h>

#include <cstring>

namespace distill {
namespace {

using Ids = Completions::Ids;

constexpr std::string_view header_start = R"({"format":"fusel-completions","version":)";
constexpr int current_version = 1;

struct Line {
  Ids prompt, completion;

  std::string text() const {
    return nlohmann::ordered_json{{"prompt", prompt}, {"completion", completion}}.dump() + '\n';
  }
};

/// Takes the first line off `rest`, if it is exactly as Line::text() writes one.
std::optional<Line> take_line(std::string_view& rest) {
  const std::string_view text = rest.substr(0, rest.find('\n') + 1);
  const Json record = Json::parse(text, nullptr, false);
  for (const char* key : {"prompt", "completion"}) {
    const Json& ids = member(record, key);
    if (!ids.is_array() || ids.empty() || !std::ranges::all_of(ids, &Json::is_number_integer))
      return {};
  }
  Line line{record["prompt"].get<Ids>(), record["completion"].get<Ids>()};
  if (line.text() != text) return {};
  rest.remove_prefix(text.size());
  return line;
}

/// The file that --out names, which may only replace an earlier result. A link stays a link.
fs::path checked_output(const fs::path& path) {
  if (std::error_code absent; !fs::exists(path, absent)) return path;
  if (!fs::is_regular_file(path)) fail("{}: --out must be a file", path.native());
  const MappedFile old(path);
  for (std::string_view rest = old.text(); !rest.empty();) {
    if (!take_line(rest))
      fail("{}: --out would overwrite a file that this command did not write", path.native());
  }
  return fs::is_symlink(path) ? fs::canonical(path) : path;
}

/// Empty if not even the header is whole.
std::string_view after_header(std::string_view text) {
  return text.substr(std::min(text.find('\n'), text.size() - 1) + 1);
}

void require_same_recipe(const Json& header, const Json& recipe) {
  if (member(header, "version") != current_version)
    fail("its format version is {}, which is newer than this fusel's {}",
         brief(member(header, "version")), current_version);
  for (const auto& item : member(header, "recipe").items()) {
    if (member(recipe, item.key().c_str()) != item.value())
      fail("these lines were begun with another {}: {}; repeat that command, or delete this file",
           item.key(), brief(item.value()));
  }
}

}  // namespace

Completions::Completions(const fs::path& path, const Json& recipe, Ids stop_ids, Int total,
                         const std::function<Ids(Int)>& prompt)
    : path_(checked_output(path)),
      unfinished_(path_.native() + ".unfinished"),
      lock_(unfinished_, O_RDWR | O_CREAT, unfinished_),
      stop_ids_(std::move(stop_ids)) {
  lock_.lock("file");
  const MappedFile earlier(unfinished_);
  std::string_view rest = after_header(earlier.text());
  at_place(unfinished_, [&] {
    if (!header_start.starts_with(earlier.text().substr(0, header_start.size())))
      fail("fusel-distill did not write this file; move it, or choose another --out");
    if (!rest.empty())
      require_same_recipe(parse_object(earlier.text().substr(0, earlier.size - rest.size())),
                          recipe);
  });
  // A crash may have left half a line, or a hole.
  std::size_t whole = 0;
  while (size_ < total) {
    const std::optional<Line> line = take_line(rest);
    if (!line || line->prompt != prompt(size_)) break;
    count(line->completion);
    whole = earlier.size - rest.size();
  }
  fs::resize_file(unfinished_, whole);
  file_.open(unfinished_, std::ios::app);
  if (size_ == 0) file_ << header_start << current_version << R"(,"recipe":)" << recipe << "}\n";
}

Completions::~Completions() {
  if (std::error_code ignored; size_ == 0) fs::remove(unfinished_, ignored);
}

void Completions::count(const Ids& completion) {
  ++size_;
  tokens_ += std::ssize(completion);
  stopped_ += std::ranges::count(stop_ids_, completion.back()) > 0 ? 1 : 0;
}

void Completions::add(const Ids& prompt, const Ids& completion) {
  if (!(file_ << Line{prompt, completion}.text() << std::flush))
    fail("{}: {}", unfinished_.native(), +std::strerror(errno));
  count(completion);
}

void Completions::finish() {
  // Hours may have passed, in which somebody may have put a file there.
  write_atomically(checked_output(path_), after_header(MappedFile(unfinished_).text()));
  fs::remove(unfinished_);
}

}  // namespace distill
