#include <fusel/io/detail/file.h>
#include <fusel/io/detail/json.h>

#include <cmath>

namespace fusel {
namespace {

constexpr int deepest = 32;
constexpr std::size_t most_values = 2'000'000, most_file_bytes = 100'000'000;

/// 1 for the escape of a pair's first half, 2 for its second, else 0.
int surrogate(std::string_view text) {
  if (text.size() < 6 || !text.starts_with("\\u") || (text[2] | 32) != 'd') return 0;
  const int digit = text[3] | 32;
  return digit >= 'c' && digit <= 'f' ? 2 : static_cast<int>(digit >= '8' && digit <= 'b');
}

/// Bounds the parser's recursion and memory, for which it has no option. The parser also refuses
/// three things that Python writes: NaN, Infinity and half a surrogate pair. The result is `text`
/// itself unless it has one of those, and then a strict copy in `copy`.
std::string_view strict(std::string_view text, bool count_values, std::string& copy) {
  std::size_t i = 0, copied = 0, values = 0;
  const auto replace = [&](std::size_t size, std::string_view with) {
    copy.append(text, copied, i - copied).append(with);
    copied = i + size;
    i = copied - 1;
  };
  for (int depth = 0, quoted = 0; i < text.size(); ++i) {
    const std::string_view rest = text.substr(i);
    const char c = rest.front();
    if (c == '\0') fail("a zero byte at {}: this is not JSON in UTF-8", i);
    if (c == '"') quoted ^= 1;
    if (quoted != 0 && c == '\\') {
      const int half = surrogate(rest);
      if (half == 0 || (half == 1 && surrogate(rest.substr(6)) == 2)) {
        i += half == 0 ? 1 : 11;
      } else {
        replace(6, "\\ufffd");
      }
    }
    if (quoted != 0) continue;
    if (rest.starts_with("Infinity")) replace(8, "1.00e308");
    if (rest.starts_with("NaN")) replace(3, "\"NaN\"");
    depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    values += c == ',' || c == '[' || c == '{';
    if (depth > deepest) fail("the JSON is nested deeper than {} at byte {}", deepest, i);
    if (count_values && values > most_values) fail("the JSON has over {} values", most_values);
  }
  return copied == 0 ? text : copy.append(text, copied);
}

}  // namespace

Json parse_object(std::string_view text, const Json::parser_callback_t& callback) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail("this is UTF-16; save it as UTF-8");
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) fail("expected a JSON object, but it is empty");
  if (text[first] != '{')
    fail("expected a JSON object, but it starts with {}", brief(text.substr(first, 8)));
  try {
    std::string copy;
    return Json::parse(strict(text, !callback, copy), callback);
  } catch (const Json::exception& error) {
    // Without the exception's name, and without the bytes last read, which may be many.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find(' ') + 1);
    fail("bad JSON: {}", cause.substr(0, std::min<std::size_t>(cause.find("; last read"), 200)));
  }
}

Json read_object(const std::filesystem::path& path) {
  const MappedFile file(path);
  return at_place(path, [&] {
    if (file.size > most_file_bytes) fail("the file is over the limit of 100 MB");
    return parse_object(file.text());
  });
}

std::string brief(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= 100 ? text : text.substr(0, 97) + "...";
}

Int integer_in(const Json& value, std::string_view name, Int least, Int most) {
  // Data frames write whole numbers with a point.
  const double number = value.is_number() ? value.get<double>() : NAN;
  const bool fits = std::abs(number) < 0x1p62 && number == std::trunc(number);
  if (!fits || value.get<Int>() < least || value.get<Int>() > most) {
    fail("{} is {}, but must be an integer in [{}, {}]", name,
         value.is_null() ? "missing" : brief(value), least, most);
  }
  return value.get<Int>();
}

int known_version(const Json& version, int newest) {
  if (version.is_number_integer() && version >= 1 && version <= newest) return version;
  fail("it has format version {}, and this fusel reads up to {}", brief(version), newest);
}

const Json& member(const Json& object, const char* key) {
  static const Json none;
  const auto found = object.find(key);
  return found != object.end() ? *found : none;
}

}  // namespace fusel
