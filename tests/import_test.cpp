// JSON Lines of top log-probabilities, as each producer writes them.

#include "support.h"

namespace fusel::test {
namespace {

using data::CachedSequence;

struct Import : InFolder {
  /// Every line's tokens, ids and log-probabilities, end to end.
  Values read(const std::string& text, data::ImportOptions options = {}) const {
    Values all;
    data::read_logprob_lines(
        write("lines", text),
        [&](const CachedSequence& s) {
          for (const Tensor& x : {s.tokens, s.ids, s.logprobs})
            std::ranges::copy(values(x), std::back_inserter(all));
        },
        options);
    return all;
  }
};

TEST_F(Import, EachProducerGivesTheSameRows) {
  const Values expected{4, 5, 6, 5, -1, 6, 7, -1, -1, -0.25, -inf, -0.5, -inf, -inf, -inf};
  const std::string vllm =
      R"({"prompt_logprobs": [null, {"5": {"logprob": -0.25, "rank": 1, "decoded_token": "\ud83d NaN \""}},)"
      R"( {"7": {"logprob": -Infinity}, "6": {"logprob": -0.5}}], "prompt_token_ids": [4, 5, 6]})";
  EXPECT_EQ(read(vllm + "\n"), expected);
  EXPECT_EQ(read("\xef\xbb\xbf" + vllm + "\r\n\r\n \n"), expected);
  EXPECT_EQ(read("\n" + vllm + "\r" + vllm).size(), 2 * expected.size());
  EXPECT_EQ(
      read(
          R"({"text": "", "meta_info": {"id": "x", "input_token_logprobs": [[null, 4, null], [-1, 5, "a"], [-1, 6, "b"]],)"
          R"( "input_top_logprobs": [null, [[-0.25, 5, "a"], [-0.25, 5, "a"]], [[-0.5, 6, "b"], [-Infinity, 7, "c"]]]}})"),
      expected);
  EXPECT_EQ(
      read(
          R"({"input_ids": [4.0, 5, 6], "messages": [{"role": "user"}], "logprobs": [[{"logprob": -0.25, "token": "token_id:5"}],)"
          R"( [{"logprob": -0.5, "token": "token_id:6"}, {"logprob": -Infinity, "token": "token_id:7"}]]})"),
      expected);
}

std::string joined(std::initializer_list<std::string> parts) {
  std::string text;
  for (const std::string& part : parts) text += part;
  return text;
}

// The prompt is 4, 5, 6, and the server has generated 7, 8.
const Values prompt_taught{4, 5, 6, 5, 6, -1, -1, -2, -inf};
const Values generated_taught{4, 5, 6, 7, 8, -1, -1, 7, 8, -1, -inf, -inf, -3, -4, -inf};
const Values both_taught{4, 5, 6, 7, 8, 5, 6, 7, 8, -1, -1, -2, -3, -4, -inf};
const std::string prompt_ids = R"("prompt_token_ids": [4, 5, 6])";
const std::string prompt_scores =
    R"("prompt_logprobs": [null, {"5": {"logprob": -1}}, {"6": {"logprob": -2}}])";

TEST_F(Import, VllmResponses) {
  const std::string chat_choice =
      R"({"message": {"content": "x"}, "token_ids": [7, 8], "logprobs": {"content": [)"
      R"({"token": "token_id:7", "logprob": -3, "top_logprobs": [{"token": "token_id:7", "logprob": -3}]},)"
      R"({"token": "token_id:8", "logprob": -4, "top_logprobs": [{"token": "token_id:8", "logprob": -4}]}]}})";
  const std::string chat = joined({R"({"choices": [)", chat_choice, "], ", prompt_ids});
  EXPECT_EQ(read(chat + "}"), generated_taught);
  EXPECT_EQ(read(joined({chat, ", ", prompt_scores, "}"})), prompt_taught);
  EXPECT_EQ(read(joined({chat, ", ", prompt_scores, "}"}), {.keep_generated = true}), both_taught);
  EXPECT_EQ(read(joined(
                {R"({"response": {"status_code": 200, "body": )", chat, R"(}}, "error": null})"})),
            generated_taught);

  const std::string two =
      joined({R"({"choices": [)", chat_choice, ", ", chat_choice, "], ", prompt_ids});
  EXPECT_EQ(read(two + "}").size(), 2 * generated_taught.size());
  EXPECT_EQ(read(joined({two, ", ", prompt_scores, "}"})), prompt_taught);

  const auto completion = [](const std::string& fields, const char* echoed) {
    return joined({R"({"choices": [{)", fields,
                   R"(, "token_ids": [7, 8], "logprobs": {"tokens": ["a"], "top_logprobs": [)",
                   echoed, R"({"token_id:7": -3}, {"token_id:8": -4}]}}]})"});
  };
  EXPECT_EQ(read(completion(prompt_ids, "")), generated_taught);
  EXPECT_EQ(read(completion(joined({prompt_ids, ", ", prompt_scores}),
                            R"(null, {"token_id:5": -1}, {"token_id:6": -2}, )"),
                 {.keep_generated = true}),
            both_taught);
  EXPECT_EQ(
      read(joined(
          {"{", prompt_ids,
           R"(, "outputs": [{"token_ids": [7, 8], "logprobs": [{"7": {"logprob": -3}}, {"8": {"logprob": -4}}]}]})"})),
      generated_taught);
  // Text beside a scored prompt is left out, but is no substitute for ids.
  const std::string text =
      R"("choices": [{"token_ids": [7], "logprobs": {"top_logprobs": [{"12": -1}]}}])";
  EXPECT_EQ(read(joined({"{", text, ", ", prompt_ids, ", ", prompt_scores, "}"})), prompt_taught);
  EXPECT_TRUE(throws([&] { read(joined({"{", text, ", ", prompt_ids, "}"})); },
                     {"return_tokens_as_token_ids"}));
  EXPECT_EQ(
      read(
          R"({"prompt_token_ids": [1, 2], "prompt_logprobs": [null, {"2": {"logprob": -9999.0}}]})"),
      (Values{1, 2, 2, -1, -inf, -inf}));
}

TEST_F(Import, SglangResponses) {
  const std::string output =
      R"("prompt_tokens": 3, "output_token_logprobs": [[-3, 7, null], [-4, 8, null]], "output_top_logprobs": [[[-3, 7, null]], [[-4, 8, null]]])";
  const std::string late =
      R"("input_token_logprobs": [[null, 5, null], [-2, 6, null]], "input_top_logprobs": [null, [[-2, 6, null]]], )";
  const auto line = [&](const std::string& input, const std::string& ids) {
    return joined({R"({"meta_info": {)", input, output, "}", ids.empty() ? "" : ", ", ids, "}"});
  };
  EXPECT_EQ(read(line(late, prompt_ids)), (Values{4, 5, 6, -1, 6, -1, -inf, -2, -inf}));
  EXPECT_EQ(read(line("", R"("input_ids": [4, 5, 6])")), generated_taught);
  EXPECT_EQ(
      read(line(R"("input_token_logprobs": [[null, 6, null]], "input_top_logprobs": [null], )",
                prompt_ids)),
      generated_taught);
  EXPECT_TRUE(throws([&] { read(line(late, "")); }, {"2 of the prompt's 3", "input_ids"}));
  EXPECT_TRUE(throws([&] { read(line("", "")); }, {"0 of the prompt's 3"}));
  EXPECT_TRUE(throws([&] { read(line(late, R"("input_ids": [4, 5, 9])")); }, {"not the end"}));
  EXPECT_EQ(
      read(
          R"({"input_ids": [1, 2], "meta_info": {"input_top_logprobs": [null, [[null, 2, null]]]}})"),
      (Values{1, 2, 2, -1, -inf, -inf}));
}

TEST_F(Import, AxolotlSamples) {
  const std::string ids = R"({"input_ids": [4, 5, 6, 7, 8], )";
  EXPECT_EQ(read(ids + R"("logprobs": [[-3], [-4]], "target_token_ids": [[7], [8]]})"),
            generated_taught);
  EXPECT_EQ(
      read(
          ids +
          R"("labels": [-100, -100, -100, 7, 8], "logprobs": [[-1], [-3], [-4]], "target_token_ids": [[6], [7], [8]]})"),
      generated_taught);
  const std::string prepared =
      ids +
      R"("target_logprobs": [[-Infinity], [null], [-1], [-3], [-4]], )"
      R"("target_token_ids": [[0], [0], [6], [7], [8]], "target_mask": [[0], [0], [0], [1], [1]]})";
  EXPECT_EQ(read(prepared), generated_taught);
  EXPECT_EQ(
      data::read_logprob_lines(write("lines", prepared), [](const auto&) {}).renormalized_rows, 2);
}

TEST_F(Import, EachSequenceHasTheTemperatureOfItsRows) {
  const auto temperature = [&](const std::string& fields, data::ImportOptions options = {}) {
    std::optional<double> found = -1;
    data::read_logprob_lines(
        write("lines", joined({R"({"input_ids": [4, 5], )", fields, "}"})),
        [&](const CachedSequence& s) { found = s.temperature; }, options);
    return found;
  };
  const std::string input = R"("input_top_logprobs": [null, [[-1, 5]]])",
                    output = R"("output_top_logprobs": [[[-1, 7]]])",
                    warm = R"(, "sampling_params": {"top_p": 0.9, "temperature": 0.7})";
  const auto sglang = [](const std::string& lists) {
    return joined({R"("output_ids": [7], "meta_info": {)", lists, "}"});
  };
  const std::string both = sglang(joined({input, ", ", output}));
  EXPECT_EQ(temperature(sglang(output)), std::nullopt);
  EXPECT_EQ(temperature(sglang(output), {.generated_temperature = 2}), 2);
  EXPECT_EQ(temperature(sglang(output) + warm), 0.7);
  EXPECT_EQ(temperature(sglang(output) + R"(, "sampling_params": {"temperature": 0})"), 1);
  EXPECT_EQ(temperature(both + warm, {.generated_temperature = 2}), 1);
  EXPECT_EQ(temperature(both, {.keep_generated = true}), std::nullopt);
  EXPECT_TRUE(throws([&] { temperature(both + warm, {.keep_generated = true}); },
                     {"lines:1", "temperature 1", "at 0.7"}));

  const std::string vllm =
      R"("choices": [{"token_ids": [7], "logprobs": [{"7": {"logprob": -3}}]}])";
  EXPECT_EQ(temperature(vllm + warm), 1);
  EXPECT_EQ(temperature(vllm, {.generated_temperature = 0.7}), 0.7);
  EXPECT_EQ(temperature(R"("logprobs": [[-1]], "target_token_ids": [[5]])"), 1);
  EXPECT_EQ(temperature(R"("target_logprobs": [[0]], "target_token_ids": [[5]])"), std::nullopt);
}

TEST_F(Import, ACacheTakesAndGivesOnlyRowsOfItsTemperature) {
  CachedSequence rows{from_vector(Ids{1}), zeros({1, 1}, DType::i64), zeros({1, 1}), {}, 1};
  data::CacheWriter writer(folder, {.vocab_size = 2, .temperature = 2});
  EXPECT_TRUE(throws([&] { writer.add(rows); }, {"temperature 2", "have 1"}));
  rows.temperature = 2;
  writer.add(rows);
  writer.finish();
  EXPECT_EQ(data::TeacherCache(folder).read(0).temperature, 2);
}

TEST_F(Import, LongSequence) {
  std::string tokens = "0", entries = "null";
  for (int i = 0; i < 120000; ++i) {
    tokens += ",1";
    entries += R"(,{"1":{"logprob":-1}})";
  }
  EXPECT_EQ(read(R"({"outputs":[{"ignored":[)" + entries + R"(]}],"prompt_token_ids":[)" + tokens +
                 R"(],"prompt_logprobs":[)" + entries + "]}")
                .size(),
            3 * 120001);
}

TEST_F(Import, BadLinesAreNamed) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"prompt_token_ids": [1, 2], "prompt_logprobs": [null)", "bad JSON"},
      {R"({"prompt_token_ids": [1, 2], "prompt_logprobs": [null]})", "1 entries for 2 tokens"},
      {R"({"prompt_token_ids": [1, -2], "prompt_logprobs": [null, {}]})", "prompt_token_ids[1]"},
      {R"({"prompt_token_ids": [1, 2], "prompt_logprobs": [null, {"2": {"logprob": NaN}}]})",
       "prompt_logprobs[1]"},
      {R"({"input_ids": [1, 2], "logprobs": [[{"logprob": -1, "token": "12"}]]})", "token_id:"},
      {R"({"logprobs": [[]]})", "input_ids"},
      {R"({"choices": [{"logprobs": {}}]})", "OpenAI"},
      {R"({"prompt_token_ids": [1, 2], "prompt_logprobs": null, "logprobs": [{"3": -1}]})",
       "no prompt_logprobs"},
      {"[1]", "object"},
      {R"({"messages": [], "scores": [[{"logprob": -1, "token": "token_id:1"}]]})", "no token ids"},
      {R"({"response": null, "error": {"message": "too long"}})", "too long"},
      {R"({"input_ids": [1, 2], "logprobs": [[-1, -2]], "target_token_ids": [[1]]})",
       "logprobs[0]"},
      {R"({"input_ids": [1, 2], "logprobs": [[-1, -2]]})", "no ids"},
      {R"({"input_ids": [1], "logprobs": [[-1], [-1]], "target_token_ids": [[1], [1]]})",
       "2 entries for 1"},
      {R"({"prompt_token_ids": [1, 2], "prompt_logprobs": [null, {"1": 0, "2": 0, "3": 0}]})",
       "sum to 3"},
  };
  for (const auto& bad : cases)
    EXPECT_TRUE(throws([&] { read("\n" + bad.first); }, {"lines:2: ", bad.second}));
  EXPECT_TRUE(throws([&] { read("\r\n"); }, {"empty"}));
}

}  // namespace
}  // namespace fusel::test
