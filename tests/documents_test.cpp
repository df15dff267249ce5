// Files of documents, and how they are packed.

#include "support.h"

#include <map>
#include <numeric>
#include <random>

namespace fusel::test {
namespace {

using Int = std::int64_t;

class Documents : public InFolder {
 protected:
  /// Each character is a token, and an x counts. A token's id is its position in the file.
  data::TokenFile file_of(const std::vector<std::string>& documents,
                          const char* version = "1") const {
    Ids offsets{0};
    std::vector<bool> counted;
    for (const std::string& document : documents) {
      for (const char c : document) counted.push_back(c == 'x');
      offsets.push_back(std::ssize(counted));
    }
    save_safetensors(folder / "documents", {{{"tokens", arange(offsets.back(), DType::i32)},
                                             {"counted", from_vector(counted)},
                                             {"offsets", from_vector(offsets)}},
                                            {{"format", "fusel-documents"}, {"version", version}}});
    return data::TokenFile(folder / "documents");
  }
};

TEST_F(Documents, ArePackedWithTheirOwnLabels) {
  const data::Batches batches(file_of({"..xx.", "...", "xx", ".x.x", "..xxxxxx"}), {.seq_len = 5});
  const data::Batch batch = batches.in_order(0);
  EXPECT_EQ(batch.documents, (Ids{5, 5, 3, 1, 1, 3, 2}));
  // The last document is cut, and its second window has its prompt again.
  EXPECT_EQ(values(batch.tokens),
            (Values{14, 15, 16, 17, 18, 14, 15, 18, 19, 20, 0, 1, 2, 8, 0, 10, 11, 12, 0, 0}));
  const double no = -100;
  EXPECT_EQ(values(batch.labels),
            (Values{no, 16, 17, 18, 19, no, no, no, 20, 21, no, 2, 3, 9, no, 11, no, 13, no, no}));
  EXPECT_EQ(batch.counted, 11);
  const data::Packing packing = batches.packing().value_or(data::Packing{});
  EXPECT_EQ((Ids{packing.documents, packing.cut, packing.uncounted}), (Ids{5, 1, 1}));
  EXPECT_NEAR(packing.padding, 0.15, 1e-12);
}

TEST_F(Documents, AreNotCutByDefault) {
  const data::Batches batches(file_of({std::string(600, '.') + std::string(38, 'x'), ".x"}), {});
  EXPECT_EQ(batches.in_order(0).documents, (Ids{637, 1}));
  const data::TokenFile huge = file_of({std::string(20000, 'x')});
  EXPECT_EQ(data::Batches(huge, {}).max_time(), data::longest_default_row);
}

/// What each counted token sees: the ids before it in its window.
std::map<Int, Ids> contexts_of(const data::Batches& batches) {
  const data::Batch batch = batches.in_order(0, batches.rows());
  const Ids tokens = batch.tokens.to_vector<Int>(), labels = batch.labels.to_vector<Int>();
  std::map<Int, Ids> contexts;
  for (Int first = 0; const Int length : batch.documents) {
    for (Int at = first; at < first + length; ++at) {
      if (labels[at] < 0) continue;
      EXPECT_FALSE(contexts.contains(labels[at])) << labels[at] << " counts twice";
      contexts[labels[at]].assign(tokens.begin() + first, tokens.begin() + at + 1);
    }
    first += length;
  }
  return contexts;
}

TEST_F(Documents, ThatAreCutKeepTheirStartTheirQuestionAndAnOverlap) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 100; ++trial) {
    std::string chat;
    std::vector<data::Span> question_of;  // [tokens]
    for (int turn = trial % 4; turn >= 0; --turn) {
      const data::Span question{std::ssize(chat), 1 + static_cast<Int>(random() % 23)};
      chat += std::string(question.count, '.') + std::string(1 + random() % 200, 'x');
      question_of.resize(chat.size(), question);
    }
    const auto contexts = contexts_of(data::Batches(file_of({chat}), {.seq_len = 64}));
    ASSERT_EQ(std::ssize(contexts), std::ranges::count(chat, 'x')) << chat;
    for (const auto& [token, context] : contexts) {
      const data::Span question = question_of[token];
      const Int so_far = std::min<Int>(token - question.first - question.count, 9);
      for (const data::Span seen : {question_of[0], question, {token - so_far, so_far}}) {
        Ids ids(seen.count);
        std::iota(ids.begin(), ids.end(), seen.first);
        ASSERT_TRUE(std::ranges::includes(context, ids)) << chat << " at " << token;
      }
      ASSERT_EQ(std::ranges::adjacent_find(context, std::greater_equal()), context.end());
    }
  }
}

TEST_F(Documents, LeaveOutAnAnswerWhosePromptCannotFit) {
  const std::string long_prompt(40, '.');
  const data::Batches batches(file_of({long_prompt + "xx", ".xx" + long_prompt + "xx..x"}),
                              {.seq_len = 32});
  Ids counted;
  for (const auto& [token, context] : contexts_of(batches)) counted.push_back(token);
  EXPECT_EQ(counted, (Ids{43, 44, 89}));
  EXPECT_EQ(batches.packing().value_or(data::Packing{}).left_out, 2);
  EXPECT_TRUE(throws([&] { data::Batches(file_of({long_prompt + "x"}), {.seq_len = 32}); },
                     {"no prompt fits a row of 32"}));
}

TEST_F(Documents, ThatAreWrittenOverAreNotReadAgain) {
  const data::TokenFile file = file_of({std::string(5000, 'x')});
  file_of({".x"});  // This is renamed over it, which leaves the mapped one whole.
  EXPECT_EQ(file.read(4999, 1, INT64_MAX), Ids{4999});
  const data::TokenFile second = file_of({std::string(5000, 'x')});
  std::filesystem::resize_file(folder / "documents", 0);
  EXPECT_THROW(second.read(4999, 1, INT64_MAX), FileChanged);
}

TEST_F(Documents, LeaveLittlePaddingAndComeOnceInAPass) {
  std::mt19937 random(0);
  std::vector<std::string> chats(500);
  Ids expected;
  for (Int first = 0; std::string & chat : chats) {
    const auto length = static_cast<Int>(std::lognormal_distribution(5.0, 0.8)(random)) + 4;
    const Int prompt = std::min<Int>(length / 2, 400);
    chat = std::string(prompt, '.') + std::string(length - prompt, 'x');
    for (Int i = prompt; i < length; ++i) expected.push_back(first + i);
    first += length;
  }
  data::Batches batches(file_of(chats), {.batch_size = 1, .seq_len = 512});
  EXPECT_LT(batches.packing().value_or(data::Packing{.padding = 1}).padding, 0.02);
  Ids labels;
  for (Int i = 0; i < batches.rows(); ++i)
    std::ranges::copy(batches[batches.rows() + i].labels.to_vector<Int>(),
                      std::back_inserter(labels));
  std::erase(labels, -100);
  EXPECT_FALSE(std::ranges::is_sorted(labels));
  std::ranges::sort(labels);
  EXPECT_EQ(labels, expected);
}

TEST_F(Documents, OfAlikeLengthsLeaveLittlePaddingToo) {
  std::vector<std::string> chats(400);
  for (std::size_t i = 0; i < chats.size(); ++i) chats[i].assign(50 + i % 37, 'x');
  const data::Batches batches(file_of(chats), {.seq_len = 256});
  EXPECT_LT(batches.packing().value_or(data::Packing{.padding = 1}).padding, 0.05);
}

TEST_F(Documents, GivePromptsUpToTheirLastTurn) {
  const data::TokenFile file = file_of({".x.xx.", "..", "xxx", ".......x"});
  const std::vector<Ids> prompts{file.prompt(0, 99), file.prompt(1, 99), file.prompt(2, 99)};
  EXPECT_EQ(prompts, (std::vector<Ids>{{0, 1, 2}, {6, 7}, {8}}));
  const auto described = [&](Int seq_len, Int room) {
    return training::DataLoader(file, {.seq_len = seq_len, .on_policy = 1, .max_new_tokens = room})
        .describe();
  };
  EXPECT_NE(described(6, 3).find("; 1 prompts are left out"), std::string::npos);
  EXPECT_NE(described(6, 5).find("; 2 prompts are left out"), std::string::npos);
  EXPECT_TRUE(throws([&] { described(6, 6); }, {"--max-new-tokens"}));
  EXPECT_TRUE(throws([&] { data::pack({{{1}, {true}}}, {}); }, {"document 0", "1 tokens"}));
}

TEST_F(Documents, ThatCannotServeAreRefused) {
  EXPECT_TRUE(throws([&] { file_of({".x"}, "3"); }, {"version"}));
  EXPECT_TRUE(throws([&] { file_of({".x", ""}); }, {"offsets"}));
  EXPECT_TRUE(
      throws([&] { data::Batches(file_of({"x", ".."}), {}); }, {"no document has a token"}));
  EXPECT_TRUE(throws([&] { data::Batches(file_of({".xxx"}), {.vocab_size = 3}); }, {"token 3"}));
}

}  // namespace
}  // namespace fusel::test
