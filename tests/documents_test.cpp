// Files of documents, and how they are packed.

#include "support.h"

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
  const data::Batches batches(file_of({"..xx.", "...", "xx", ".x.x", "..xxxxxxx"}), {.seq_len = 5});
  const data::Batch batch = batches.in_order(0);
  EXPECT_EQ(batch.documents, (Ids{5, 3, 1, 1, 3, 2, 3, 2}));
  EXPECT_EQ(values(batch.tokens),
            (Values{17, 18, 19, 20, 21, 0, 1, 2, 8, 0, 10, 11, 12, 0, 0, 14, 15, 16, 0, 0}));
  const double no = -100;
  EXPECT_EQ(values(batch.labels),
            (Values{18, 19, 20, 21, 22, no, 2, 3, 9, no, 11, no, 13, no, no, no, 16, 17, no, no}));
  EXPECT_EQ(batch.counted, 12);
  const data::Packing packing = batches.packing().value_or(data::Packing{});
  EXPECT_EQ((Ids{packing.documents, packing.cut, packing.uncounted}), (Ids{5, 1, 1}));
  EXPECT_EQ(packing.padding, 0.25);
}

TEST_F(Documents, LeaveLittlePaddingAndComeOnceInAPass) {
  std::mt19937 random(0);
  std::vector<std::string> chats(500);
  Ids expected;
  for (Int first = 0; std::string & chat : chats) {
    const auto length = static_cast<Int>(std::lognormal_distribution(5.0, 0.8)(random)) + 4;
    chat = std::string(length / 2, '.') + std::string(length - length / 2, 'x');
    for (Int i = length / 2; i < length; ++i) expected.push_back(first + i);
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
  std::vector<Ids> prompts = data::Prompts(file, 3, {.batch_size = 4, .seq_len = 6})[0];
  std::ranges::sort(prompts);
  EXPECT_EQ(prompts, (std::vector<Ids>{{0, 1, 2}, {6, 7}, {8}, {14, 15, 16, 17}}));
  EXPECT_TRUE(throws([&] { data::Prompts(file, 6, {.seq_len = 6}); }, {"max_new_tokens"}));
  EXPECT_TRUE(throws([&] { data::pack({{{1}, {true}}}, {}); }, {"document 0", "1 tokens"}));
}

TEST_F(Documents, ThatCannotServeAreRefused) {
  EXPECT_TRUE(throws([&] { file_of({".x"}, "2"); }, {"version"}));
  EXPECT_TRUE(throws([&] { file_of({".x", ""}); }, {"offsets"}));
  EXPECT_TRUE(
      throws([&] { data::Batches(file_of({"x", ".."}), {}); }, {"no document has a token"}));
  EXPECT_TRUE(throws([&] { data::Batches(file_of({".xxx"}), {.vocab_size = 3}); }, {"token 3"}));
}

}  // namespace
}  // namespace fusel::test
