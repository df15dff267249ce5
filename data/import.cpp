#include <fusel/data/import.h>
#include <fusel/io/detail/file.h>
#include <fusel/io/detail/json.h>
#include <fusel/tensor/factories.h>

#include <charconv>
#include <optional>

namespace fusel::data {
namespace {

constexpr std::size_t most_line_bytes = std::size_t{1} << 31, most_ids = 1024, most_held = 100'000;
constexpr std::int64_t most_slots = std::int64_t{1} << 28;
constexpr float none = -std::numeric_limits<float>::infinity();

using Entry = std::vector<std::pair<std::int32_t, float>>;  // what the teacher says of one token

std::int32_t id_of(const Json& id) {
  return static_cast<std::int32_t>(integer_in(id, "an id", 0, INT32_MAX));
}

std::int32_t id_in_text(const Json& name) {
  const std::string text = name.is_string() ? name.get<std::string>() : "";
  const char* end = text.data() + text.size();
  std::int32_t id = -1;
  if (std::from_chars(text.data() + (text.starts_with("token_id:") ? 9 : 0), end, id).ptr != end ||
      id < 0) {
    fail("the token {} is no id; vLLM gives ids with --return-tokens-as-token-ids", brief(name));
  }
  return id;
}

void add_slot(Entry& entry, std::int32_t id, const Json& logprob) {
  if (!logprob.is_number()) fail("the log-probability of id {} is {}", id, brief(logprob));
  // An id that comes twice is one token reported twice.
  if (std::ranges::count(entry, id, &Entry::value_type::first) > 0) return;
  if (entry.size() == most_ids) fail("there are more than {} ids", most_ids);
  const double value = std::min(logprob.get<double>(), 1e30);
  entry.emplace_back(id, value < -1e30 ? none : static_cast<float>(value));
}

Entry entry_of(const Json& given) {
  Entry entry;
  if (!given.is_null() && !given.is_structured())
    fail("{} is not a list of log-probabilities", brief(given));
  for (const auto& item : given.items()) {
    const Json& slot = item.value();
    if (given.is_object()) {  // vLLM
      add_slot(entry, id_in_text(item.key()), slot.is_object() ? member(slot, "logprob") : slot);
    } else if (slot.is_array() && slot.size() >= 2) {  // SGLang
      add_slot(entry, id_of(slot[1]), slot[0]);
    } else {  // axolotl
      const Json& token = member(slot, "token");
      if (!token.is_string() || !token.get<std::string>().starts_with("token_id:")) {
        fail("{} has no token like \"token_id:123\", and text cannot be imported", brief(slot));
      }
      add_slot(entry, id_in_text(token), member(slot, "logprob"));
    }
  }
  std::ranges::stable_sort(entry, std::greater{}, &Entry::value_type::second);
  return entry;
}

/// Takes each element of a line's lists as the parser completes it, so that a long sequence never
/// exists as a JSON tree.
class LineReader {
 public:
  bool operator()(int depth, Json::parse_event_t event, const Json& parsed) {
    using enum Json::parse_event_t;
    if (event == key && depth == 1) nested_ = parsed == "meta_info";
    const int field_depth = nested_ ? 2 : 1;
    if (event == key && depth <= field_depth) field_ = parsed;
    if (field_ == "choices" || field_ == "top_logprobs") {
      fail("this is an OpenAI response, which has no token ids and cannot be imported");
    }
    if (depth >= field_depth && !has_tokens() && !has_entries()) return false;
    if (++(depth > field_depth ? in_element_ : outside_) > most_held)
      fail("{} has too many values", brief(field_));
    if (depth != field_depth + 1 || (event != value && event != array_end && event != object_end))
      return true;
    in_element_ = 0;
    take(parsed);
    return false;
  }

  CachedSequence sequence() {
    // vLLM's are of what it generated, which is no part of these tokens.
    if (entries_.size() > 1 || tokens_.contains("prompt_token_ids")) entries_.erase("logprobs");
    if (entries_.empty())
      fail(
          "there is no prompt_logprobs (which vLLM gives only if asked), "
          "meta_info.input_top_logprobs, or logprobs beside input_ids");
    if (tokens_.empty())
      fail("there is no prompt_token_ids, input_ids or meta_info.input_token_logprobs");
    const auto& [name, entries] = *entries_.begin();
    // input_ids is the whole sequence, where another list may be a part of it.
    const std::vector<std::int32_t>& tokens =
        name == "prompt_logprobs" && tokens_.contains("prompt_token_ids")
            ? tokens_["prompt_token_ids"]
            : tokens_.begin()->second;
    const std::int64_t length = std::ssize(tokens), ahead = length - std::ssize(entries);
    if (ahead < 0 || (ahead > 0 && name == "prompt_logprobs"))
      fail("{} has {} entries for {} tokens", name, entries.size(), length);

    const std::int64_t k = std::ssize(*std::ranges::max_element(entries, {}, &Entry::size));
    if (length * k > most_slots) fail("{} tokens of {} ids are over the limit of 2^28", length, k);
    std::vector<std::int32_t> ids(length * k, -1);
    std::vector<float> logprobs(length * k, none);
    // Entries end with the sequence. That of token i belongs to the row before it.
    for (std::int64_t token = std::max<std::int64_t>(ahead, 1); token < length; ++token) {
      for (std::int64_t at = (token - 1) * k; const auto& slot : entries[token - ahead]) {
        std::tie(ids[at], logprobs[at]) = slot;
        ++at;
      }
    }
    return {from_vector(tokens), from_vector(ids, {length, k}), from_vector(logprobs, {length, k})};
  }

 private:
  bool has_tokens() const {
    return field_ == "prompt_token_ids" || field_ == "input_ids" ||
           field_ == "input_token_logprobs";
  }
  bool has_entries() const {
    return field_ == "prompt_logprobs" || field_ == "input_top_logprobs" ||
           (field_ == "logprobs" && !nested_);
  }

  void take(const Json& element) {
    const auto append = [&](auto& list, const auto& convert) {
      try {
        list.push_back(convert());
      } catch (const Error& error) {
        fail("{}[{}]: {}", field_, list.size(), error.what());
      }
    };
    if (has_entries()) {
      append(entries_[field_], [&] { return entry_of(element); });
    } else if (field_ == "input_token_logprobs") {
      append(tokens_[field_],
             [&] { return id_of(element.is_array() && element.size() > 1 ? element[1] : Json()); });
    } else {
      append(tokens_[field_], [&] { return id_of(element); });
    }
  }

  std::string field_;
  bool nested_ = false;
  std::size_t in_element_ = 0, outside_ = 0;
  std::map<std::string, std::vector<std::int32_t>> tokens_;
  std::map<std::string, std::vector<Entry>> entries_;
};

}  // namespace

void read_logprob_lines(const std::filesystem::path& path,
                        const std::function<void(const CachedSequence&)>& take) {
  const MappedFile file(path);
  bool any = false;
  std::string_view rest = file.text();
  for (std::int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view line =
        rest.substr(0, rest.substr(0, most_line_bytes + 1).find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(rest.size(), 1));
    if (line.find_first_not_of(" \t\r\xef\xbb\xbf") == std::string_view::npos) continue;
    at_place(fmt::format("{}:{}", path.native(), number), [&] {
      if (line.size() > most_line_bytes) fail("the line is over the limit of 2 GiB");
      LineReader reader;
      parse_object(line, std::ref(reader));
      take(reader.sequence());
    });
    any = true;
  }
  if (!any) fail("{}: the file is empty", path.native());
}

}  // namespace fusel::data
