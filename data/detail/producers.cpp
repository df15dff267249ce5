// One reader for each producer. They follow vLLM 0.35 (entrypoints/openai), SGLang 1.0
// (tokenizer_manager.py) and axolotl 0.21 (integrations/kd/chat_template.py).

#include <fusel/data/detail/logprob_line.h>
#include <fusel/io/detail/file.h>

#include <algorithm>

namespace fusel::data {
namespace {

bool has(const Json& object, const char* key) { return !member(object, key).is_null(); }

void require_count(const char* name, std::size_t entries, std::size_t tokens) {
  if (entries != tokens) fail("{} has {} entries for {} tokens", name, entries, tokens);
}

/// A field of a choice, which a chat response and the offline API keep once for all choices.
const Json* holder_of(const char* key, const Json& choice, const Json& body) {
  return has(choice, key) ? &choice : &body;
}

std::vector<std::int32_t> prompt_ids(const Json& choice, const Json& body) {
  const char* key = "prompt_token_ids";
  if (!has(choice, key) && !has(body, key)) key = "input_ids";
  return ids_in(*holder_of(key, choice, body), key);
}

Scored vllm_generated(const Json& choice, std::size_t prompt_size) {
  const Json& logprobs = member(choice, "logprobs");
  Scored generated{ids_in(choice, "token_ids"),
                   !logprobs.is_object()      ? entries_in(choice, "logprobs")
                   : has(logprobs, "content") ? entries_in(logprobs, "content")
                                              : entries_in(logprobs, "top_logprobs")};
  auto& entries = generated.entries;
  // With `echo`, a completion's entries start with the prompt's, whose first is null.
  if (has(logprobs, "top_logprobs") && entries.size() >= prompt_size && prompt_size > 0 &&
      entries[0].empty())
    entries.erase(entries.begin(), entries.begin() + static_cast<std::ptrdiff_t>(prompt_size));
  if (entries.empty()) return {};
  if (generated.tokens.empty())
    fail("there is no prompt_logprobs, and no token_ids beside the generated logprobs");
  require_count("logprobs", entries.size(), generated.tokens.size());
  return generated;
}

/// By default vLLM scores every token before it applies the request's temperature.
Sample read_vllm(const Json& choice, const Json& body, bool keep_generated) {
  Sample sample{
      .prompt{prompt_ids(choice, body),
              entries_in(*holder_of("prompt_logprobs", choice, body), "prompt_logprobs")}};
  const auto& [tokens, entries] = sample.prompt;
  if (tokens.empty()) {
    fail(
        "there is no prompt_token_ids: an OpenAI response has only text, and vLLM adds the ids "
        "for return_token_ids");
  }
  if (!entries.empty()) require_count("prompt_logprobs", entries.size(), tokens.size());
  try {
    sample.generated = vllm_generated(choice, tokens.size());
  } catch (const Error&) {
    if (entries.empty() || keep_generated) throw;  // Otherwise they are left out in any case.
  }
  if (entries.empty() && sample.generated.entries.empty())
    fail("there is no prompt_logprobs and no logprobs, which vLLM gives only if asked");
  return sample;
}

bool is_sglang(const Json& object) {
  // A data set's own columns may have any name.
  const bool from_axolotl =
      has(object, "input_ids") && (has(object, "logprobs") || has(object, "target_logprobs"));
  return (has(object, "meta_info") && !from_axolotl) || has(object, "input_top_logprobs");
}

/// SGLang scores what it generates at the request's temperature, or at 1 if that asks for the
/// likeliest token. A response does not repeat it, but the request's fields may have been added.
std::optional<double> sglang_temperature(const Json& body) {
  const Json& given = member(member(body, "sampling_params"), "temperature");
  if (given.is_null()) return {};
  if (!given.is_number() || given < 0) fail("the temperature cannot be {}", brief(given));
  return given < 1e-6 ? 1 : given.get<double>();
}

/// The lists for the input start at logprob_start_len, so they may be only the prompt's end.
Sample read_sglang(const Json& choice, const Json& body) {
  const Json& meta = has(choice, "meta_info") ? choice["meta_info"] : choice;
  const std::vector<std::int32_t> scored = ids_in(meta, "input_token_logprobs");
  Sample sample{{prompt_ids(choice, body), entries_in(meta, "input_top_logprobs")},
                {ids_in(meta, "output_token_logprobs"), entries_in(meta, "output_top_logprobs")},
                sglang_temperature(body)};
  auto& [tokens, entries] = sample.prompt;
  if (tokens.empty()) tokens = scored;
  if (tokens.empty() || (has(meta, "prompt_tokens") && meta["prompt_tokens"] != tokens.size())) {
    fail(
        "the line has {} of the prompt's {} token ids; add the request's input_ids to it, or ask "
        "SGLang for return_prompt_token_ids or logprob_start_len 0",
        tokens.size(), has(meta, "prompt_tokens") ? brief(meta["prompt_tokens"]) : "?");
  }
  if (scored.size() > tokens.size() || !std::equal(scored.rbegin(), scored.rend(), tokens.rbegin()))
    fail("the ids in input_token_logprobs are not the end of the prompt's");
  if (!scored.empty() && !entries.empty())
    require_count("input_top_logprobs", entries.size(), scored.size());

  Scored& generated = sample.generated;
  if (generated.tokens.empty()) generated.tokens = ids_in(choice, "output_ids");
  if (!generated.entries.empty())
    require_count("output_top_logprobs", generated.entries.size(), generated.tokens.size());
  if (entries.empty() && generated.entries.empty()) {
    fail(
        "meta_info has no input_top_logprobs or output_top_logprobs; SGLang gives them for "
        "return_logprob with top_logprobs_num, without return_flat_raw_top_logprobs");
  }
  return sample;
}

/// Entries from lists that run side by side: log-probabilities, ids, and perhaps a mask.
std::vector<Entry> zip_rows(const Json& line, const char* name) {
  const Json &values = member(line, name), &ids = line["target_token_ids"],
             &mask = member(line, "target_mask");
  if (!values.is_array() || !ids.is_array() || values.size() != ids.size() ||
      (!mask.is_null() && (!mask.is_array() || mask.size() != ids.size()))) {
    fail("{}, target_token_ids and any target_mask must be lists of one length", name);
  }
  std::vector<Entry> entries(ids.size());
  for (std::size_t row = 0; row < ids.size(); ++row) {
    at_place(fmt::format("{}[{}]", name, row), [&] {
      if (ids[row].empty()) return;
      const auto fits = [&](const Json& other) {
        return other.is_array() && other.size() == ids[row].size();
      };
      if (!fits(ids[row]) || !fits(values[row]) || (!mask.is_null() && !fits(mask[row])))
        fail("its length is not that of its target_token_ids and target_mask");
      for (std::size_t i = 0; i < ids[row].size(); ++i) {
        if (mask.is_null() || (mask[row][i] != 0 && mask[row][i] != false))
          add_slot(entries[row], id_of(ids[row][i]), values[row][i]);
      }
    });
  }
  return entries;
}

/// The entries are the response's, and so end with the sequence. A label of -100 drops its entry.
Sample read_axolotl(const Json& line) {
  const bool prepared = has(line, "target_logprobs");
  if (prepared && !has(line, "target_token_ids"))
    fail("there is no target_token_ids beside target_logprobs");
  Sample sample{.generated{ids_in(line, "input_ids"),
                           has(line, "target_token_ids")
                               ? zip_rows(line, prepared ? "target_logprobs" : "logprobs")
                               : entries_in(line, "logprobs")},
                .renormalized = prepared};
  if (prepared) sample.temperature.reset();  // It is the kd_temperature of axolotl's config.
  auto& [tokens, entries] = sample.generated;
  if (entries.empty()) {
    fail(
        "there is no logprobs or target_logprobs beside input_ids; axolotl's logprobs_field must "
        "be renamed to logprobs");
  }
  if (const Json& labels = member(line, "labels");
      labels.is_array() && entries.size() <= tokens.size()) {
    require_count("labels", labels.size(), tokens.size());
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (labels[tokens.size() - entries.size() + i] == -100) entries[i].clear();
    }
  }
  return sample;
}

}  // namespace

std::vector<Sample> read_samples(const Json& line, bool keep_generated) {
  // vLLM's batch runner wraps each response.
  const Json& wrapped = member(member(line, "response"), "body");
  const Json& body = wrapped.is_object() ? wrapped : line;
  for (const Json* part : {&line, &body}) {
    const Json& error = member(*part, "error");
    if (error.is_object() || (error.is_string() && !error.get<std::string>().empty()))
      fail("the request failed: {}", brief(error));
  }
  const Json& choices = member(body, has(body, "choices") ? "choices" : "outputs");
  const bool from_server = has(body, "choices") || is_sglang(body) ||
                           has(body, "prompt_token_ids") || has(body, "prompt_logprobs");
  if (!from_server) {
    if (has(body, "input_ids")) return {read_axolotl(body)};
    fail(
        "the line has no token ids (input_ids or prompt_token_ids); a data set of messages must be "
        "tokenized first, as axolotl preprocess does");
  }
  const auto read = [&](const Json& choice) {
    return is_sglang(choice) ? read_sglang(choice, body) : read_vllm(choice, body, keep_generated);
  };
  if (!choices.is_array() || choices.empty()) return {read(body)};
  std::vector<Sample> samples;
  for (const Json& choice : choices) samples.push_back(read(choice));
  return samples;
}

}  // namespace fusel::data
