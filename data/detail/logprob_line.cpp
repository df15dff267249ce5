#include <fusel/data/detail/logprob_line.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <set>

namespace fusel::data {
namespace {

constexpr std::size_t most_ids = 1024, most_in_entry = 100'000, most_values = 1 << 26;

using Names = std::set<std::string, std::less<>>;
const Names entry_lists{
    "prompt_logprobs", "input_top_logprobs", "output_top_logprobs", "top_logprobs", "content",
    "logprobs"};
const Names other_fields{
    // Any server's, and vLLM's
    "response", "body", "error", "message", "choices", "outputs", "prompt_token_ids", "token_ids",
    // SGLang's
    "meta_info", "sampling_params", "temperature", "prompt_tokens", "output_ids",
    "input_token_logprobs", "output_token_logprobs",
    // axolotl's
    "input_ids", "labels", "target_logprobs", "target_token_ids", "target_mask"};

/// vLLM writes ids as the keys "123", and with --return-tokens-as-token-ids as "token_id:123".
std::int32_t id_in_text(const Json& name, bool needs_prefix) {
  const std::string text = name.is_string() ? name.get<std::string>() : "";
  const bool prefixed = text.starts_with("token_id:");
  const char* end = text.data() + text.size();
  std::int32_t id = -1;
  if (std::from_chars(text.data() + (prefixed ? 9 : 0), end, id).ptr != end || id < 0 ||
      (needs_prefix && !prefixed)) {
    fail(
        "the token {} is text and not like \"token_id:123\", which vLLM gives with "
        "return_tokens_as_token_ids",
        brief(name));
  }
  return id;
}

const Json& logprob_in(const Json& slot) {
  if (!slot.contains("logprob")) fail("{} has no logprob", brief(slot));
  return slot["logprob"];
}

/// An entry is an object by id, a list of [logprob, id, text], or a list of {token, logprob}.
Entry entry_of(const Json& given, std::string_view list) {
  Entry entry;
  if (given.is_primitive() && !given.is_null())
    fail("{} is not a list of log-probabilities", brief(given));
  const auto add_named = [&](const Json& slot) {
    const Json& id = member(slot, "token_id");
    add_slot(entry, id.is_null() ? id_in_text(member(slot, "token"), true) : id_of(id),
             logprob_in(slot));
  };
  if (list == "content") {  // A chat's entry is the chosen token, with the alternatives inside it.
    for (const Json& slot : member(given, "top_logprobs")) add_named(slot);
    if (!entry.empty()) add_named(given);
    return entry;
  }
  for (const auto& item : given.items()) {
    const Json& slot = item.value();
    if (given.is_object()) {
      // A completion's keys are text unless they have the prefix, even if they look like numbers.
      add_slot(entry, id_in_text(item.key(), list == "top_logprobs"),
               slot.is_object() ? logprob_in(slot) : slot);
    } else if (slot.is_array() && slot.size() >= 2) {
      add_slot(entry, id_of(slot[1]), slot[0]);
    } else {
      add_named(slot);
    }
  }
  return entry;
}

/// An entry as a binary value. A bad one becomes its message, since no reader may need its list.
Json packed(const Json& given, std::string_view list) {
  // axolotl has lists of bare numbers too, with their ids in another field.
  if (given.is_array() && !given.empty() && given[0].is_primitive()) return given;
  try {
    const Entry entry = entry_of(given, list);
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(entry.data());
    return Json::binary({bytes, bytes + entry.size() * sizeof(Slot)});
  } catch (const Error& error) {
    return error.what();
  }
}

/// The parser's callback, whose result says whether to keep a value.
class Pruner {
 public:
  bool operator()(int depth, Json::parse_event_t event, Json& parsed) {
    using enum Json::parse_event_t;
    if (skipped_depth_ > 0 && (depth > skipped_depth_ || (depth == skipped_depth_ && event != key)))
      return false;
    skipped_depth_ = 0;
    if (list_depth_ > 0) return inside_list(depth, event, parsed);
    count(1);
    if (event == key) {
      key_ = parsed;
      key_depth_ = depth;
      if (!entry_lists.contains(key_) && !other_fields.contains(key_)) skipped_depth_ = depth;
      return skipped_depth_ == 0;
    }
    if (event == array_start && depth == key_depth_ && entry_lists.contains(key_))
      list_depth_ = depth;
    // The parser searches a list at the end of each object in it, which would take quadratic time.
    if (event == object_start && ++objects_ > 10'000) fail("the line has too many objects");
    return true;
  }

 private:
  bool inside_list(int depth, Json::parse_event_t event, Json& parsed) {
    using enum Json::parse_event_t;
    if (depth == list_depth_) {
      parsed = std::exchange(list_, Json::array());
      list_depth_ = 0;
      return true;
    }
    if (++in_entry_ > most_in_entry) fail("an entry of {} has too many values", key_);
    if (depth > list_depth_ + 1 || event == array_start || event == object_start) return true;
    list_.push_back(packed(parsed, key_));
    count(list_.back().size());
    in_entry_ = 0;
    return false;
  }

  void count(std::size_t values) {
    values_ += values;
    if (values_ > most_values) fail("the line has over 2^26 values outside its entries");
  }

  std::string key_;
  int key_depth_ = 0, skipped_depth_ = 0, list_depth_ = 0;
  std::size_t values_ = 0, objects_ = 0, in_entry_ = 0;
  Json list_ = Json::array();
};

template <class F>
auto convert_list(const Json& object, const char* key, F convert) {
  const Json& list = member(object, key);
  if (!list.is_null() && !list.is_array()) fail("{} is {}, but must be a list", key, brief(list));
  std::vector<decltype(convert(list))> all;
  try {
    for (const Json& element : list) all.push_back(convert(element));
  } catch (const Error& error) {
    fail("{}[{}]: {}", key, all.size(), error.what());
  }
  return all;
}

}  // namespace

Json parse_line(std::string_view text) { return parse_object(text, Pruner()); }

std::int32_t id_of(const Json& id) {
  return static_cast<std::int32_t>(integer_in(id, "an id", 0, INT32_MAX));
}

void add_slot(Entry& entry, std::int32_t id, const Json& logprob) {
  if (!logprob.is_number() && !logprob.is_null())
    fail("the log-probability of id {} is {}", id, brief(logprob));
  // An id that comes twice is one token reported twice, as the chosen one and among the likeliest.
  if (std::ranges::count(entry, id, &Slot::id) > 0) return;
  if (entry.size() == most_ids) fail("there are more than {} ids", most_ids);
  const bool impossible = logprob.is_null() || logprob <= -9999;
  entry.push_back({id, impossible ? -std::numeric_limits<float>::infinity()
                                  : static_cast<float>(std::min(logprob.get<double>(), 1e30))});
}

std::vector<std::int32_t> ids_in(const Json& object, const char* key) {
  // SGLang lists tokens as [logprob, id, text].
  const bool triples = std::string_view(key).ends_with("logprobs");
  return convert_list(object, key, [=](const Json& element) {
    return id_of(triples && element.is_array() && element.size() > 1 ? element[1] : element);
  });
}

std::vector<Entry> entries_in(const Json& object, const char* key) {
  return convert_list(object, key, [](const Json& element) {
    if (element.is_string()) fail("{}", element.get<std::string>());
    if (!element.is_binary()) fail("{} has no ids", brief(element));
    const auto& bytes = element.get_binary();
    Entry entry(bytes.size() / sizeof(Slot));
    if (!entry.empty()) std::memcpy(entry.data(), bytes.data(), bytes.size());
    return entry;
  });
}

}  // namespace fusel::data
