#include <fusel/train/detail/completions.h>

namespace fusel::training {
namespace {

constexpr std::string_view header_start = R"({"format":"fusel-completions","version":)";
constexpr int completions_version = 2;

std::string text_of(const Completion& line, bool finished, const std::string& recipe_hash) {
  nlohmann::ordered_json record;
  if (!line.id.is_null()) record["id"] = line.id;
  record.update({{"prompt", line.prompt},
                 {"completion", line.completion},
                 {"finished", finished},
                 {"recipe", recipe_hash}});
  return record.dump() + '\n';
}

struct StoredLine : Completion {
  Json recipe_hash;  // Version 1 has only the prompt and the completion.
};

/// Takes the first line off `rest`, if it is exactly as `generate` writes one.
std::optional<StoredLine> take_line(std::string_view& rest) {
  const std::string_view text = rest.substr(0, rest.find('\n') + 1);
  const Json record = Json::parse(text, nullptr, false);
  for (const char* key : {"prompt", "completion"}) {
    const Json& ids = member(record, key);
    if (!ids.is_array() || ids.empty() || !std::ranges::all_of(ids, &Json::is_number_integer))
      return {};
  }
  StoredLine line{{member(record, "id"), record["prompt"], record["completion"]},
                  member(record, "recipe")};
  const nlohmann::ordered_json version_1{{"prompt", line.prompt}, {"completion", line.completion}};
  const std::string ours = line.recipe_hash.is_string()
                               ? text_of(line, member(record, "finished") == true, line.recipe_hash)
                               : version_1.dump() + '\n';
  if (ours != text) return {};
  rest.remove_prefix(text.size());
  return line;
}

/// A link stays a link.
fs::path output_path(const fs::path& path) {
  if (std::error_code absent; !fs::exists(path, absent)) return path;
  if (!fs::is_regular_file(path)) fail("{}: --out must be a file", path.native());
  return fs::is_symlink(path) ? fs::canonical(path) : path;
}

fs::path unfinished_path(const fs::path& path) {
  return output_path(path).native() + ".unfinished";
}

/// Empty if not even the header is whole.
std::string_view after_header(std::string_view text) {
  return text.substr(std::min(text.find('\n'), text.size() - 1) + 1);
}

}  // namespace

Json Completions::begun_recipe(const fs::path& path) {
  const fs::path unfinished = unfinished_path(path);
  if (std::error_code absent; !fs::exists(unfinished, absent)) return {};
  const MappedFile file(unfinished);
  return at_place(unfinished, [&]() -> Json {
    if (!header_start.starts_with(file.text().substr(0, header_start.size())))
      fail("fusel-distill did not write this file; move it, or choose another --out");
    const std::string_view lines = after_header(file.text());
    if (lines.empty()) return {};
    const Json header = parse_object(file.text().substr(0, file.size - lines.size()));
    known_version(member(header, "version"), completions_version);
    // An older file was drawn without these.
    Json recipe{{"--top-k", 0}, {"--min-p", 0}, {"--repetition-penalty", 1}, {"--num-answers", 1}};
    if (!member(header, "recipe").is_object()) fail("its first line has no recipe");
    recipe.update(header["recipe"]);
    return recipe;
  });
}

Completions::Completions(const fs::path& path, const Json& recipe, std::vector<Int> stop_ids,
                         Int total, const std::function<Completion(Int)>& asked, bool overwrite)
    : path_(output_path(path)),
      unfinished_(unfinished_path(path)),
      recipe_hash_(hash_of(recipe.dump())),
      stop_ids_(std::move(stop_ids)),
      total_(total),
      overwrite_(overwrite) {
  file_.lock("file");
  const Json begun = begun_recipe(path);
  has_lines_ = !begun.is_null();
  remover_ = {nullptr, [this](void*) {
                if (!has_lines_ || is_done_) unlink(unfinished_.c_str());
              }};
  Json either = begun;
  if (!begun.is_null()) either.update(recipe);
  for (const auto& item : either.items()) {
    if (overwrite || member(recipe, item.key().c_str()) == member(begun, item.key().c_str()))
      continue;
    fail("{}: it began with another {}; repeat that command, or pass --overwrite",
         unfinished_.native(), item.key());
  }
  is_done_ = check_output();
  const MappedFile earlier(is_done_ ? path_ : unfinished_);
  std::string_view rest = is_done_          ? earlier.text()
                          : begun == recipe ? after_header(earlier.text())
                                            : "";
  // A crash may have left half a line, or a hole.
  std::size_t whole = 0;
  while (written_.sequences < total) {
    const std::optional<StoredLine> line = take_line(rest);
    if (!line || line->prompt != asked(written_.sequences).prompt) break;
    count(*line);
    whole = earlier.size - rest.size();
  }
  if (is_done_) return;
  fs::resize_file(unfinished_, whole);
  has_lines_ = whole > 0;
  if (!has_lines_)
    file_.write(
        fmt::format("{}{},\"recipe\":{}}}\n", header_start, completions_version, recipe.dump()));
}

bool Completions::check_output() const {
  if (std::error_code absent; !fs::exists(output_path(path_), absent)) return false;
  const MappedFile old(path_);
  Int own = 0, all = 0;
  for (std::string_view rest = old.text(); !rest.empty(); ++all) {
    const std::optional<StoredLine> line = take_line(rest);
    if (!line)
      fail("{}: --out would overwrite a file that this command did not write", path_.native());
    own += line->recipe_hash == recipe_hash_ ? 1 : 0;
  }
  if (own == total_ && all == total_) return true;
  if (all > 0 && !overwrite_)
    fail("{}: this file has the answers of another command; pass --overwrite", path_.native());
  return false;
}

bool Completions::stops(const Completion& line) const {
  return std::ranges::count(stop_ids_, line.completion.back()) > 0;
}

void Completions::count(const Completion& line) {
  ++written_.sequences;
  written_.tokens += std::ssize(line.completion);
  written_.stopped += stops(line) ? 1 : 0;
}

void Completions::add(const Completion& line) {
  file_.write(text_of(line, stops(line), recipe_hash_));
  has_lines_ = true;
  count(line);
}

void Completions::finish() {
  check_output();  // Hours may have passed, in which somebody may have put a file there.
  const MappedFile lines(unfinished_);
  std::string_view rest = after_header(lines.text());
  OutputFile out(path_);
  for (Int i = 0; i < total_; ++i) {
    const std::optional<StoredLine> line = take_line(rest);
    if (!line) fail("{}: this file has changed since it was opened", unfinished_.native());
    out.write(text_of(*line, stops(*line), recipe_hash_));
  }
  out.commit();
  is_done_ = true;
}

}  // namespace fusel::training
