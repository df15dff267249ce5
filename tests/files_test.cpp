// Safetensors, token files, the teacher cache and imports.

#include "support.h"

#include <fmt/core.h>

namespace fusel::test {
namespace {

using Files = InFolder;
using data::CachedSequence, data::CacheWriter, data::TeacherCache;

template <class T>
std::string bytes_of(const std::vector<T>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(T)};
}

std::string with_header(const std::string& header,
                        const std::string& rest = std::string(16, '\0')) {
  return bytes_of<std::uint64_t>({header.size()}) + header + rest;
}

std::string entry(const char* name, const char* dtype, const char* shape, int begin, int end) {
  return fmt::format(R"("{}": {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})", name,
                     dtype, shape, begin, end);
}

TEST_F(Files, SafetensorsRoundTrip) {
  const Safetensors saved{{{"flags", rand({3}) < 0.5},
                           {"strided", transpose(randn({3, 2}, DType::bf16, Device::best()), 0, 1)},
                           {"a \"quoted\"\n名", randn({}, DType::f64)},
                           {"none", zeros({0, 4}, DType::i32)}},
                          {{"note", R"(\ "text")"}}};
  save_safetensors(folder / "x", saved);
  const Safetensors loaded = load_safetensors(folder / "x");
  EXPECT_EQ(loaded.metadata, saved.metadata);
  for (const auto& [name, x] : saved.tensors) {
    EXPECT_EQ(loaded.tensors.at(name).dtype(), x.dtype());
    EXPECT_EQ(loaded.tensors.at(name).shape(), x.shape());
    EXPECT_EQ(values(loaded.tensors.at(name)), values(x));
  }
  loaded.tensors.at("strided").zero_();
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "x", {{{"bad", Tensor{}}}}); }, {"bad"}));
  EXPECT_EQ(values(load_safetensors(folder / "x").tensors["strided"]),
            values(saved.tensors.at("strided")));
}

TEST_F(Files, SafetensorsOfOthers) {
  const std::string header =
      "{" + entry("mask", "U8", "[1]", 0, 1) + "," + entry("odd", "F32", "[1]", 1, 5) + "}";
  write("a", with_header(header, "x" + bytes_of<float>({2.5})));
  const auto index = [&](const char* shard) {
    write("model.safetensors.index.json",
          fmt::format(R"({{"weight_map": {{"mask": "a", "odd": "{}"}}}})", shard));
    return load_safetensors(folder).tensors;
  };
  EXPECT_EQ(index("a").at("odd").item<double>(), 2.5);
  EXPECT_FALSE(index("a").at("mask").defined());
  EXPECT_TRUE(throws([&] { index("b"); }, {"index.json", "shard", "/b", "No such file"}));
  EXPECT_TRUE(throws([&] { index("../a"); }, {"../a", "not a file in this folder"}));
}

TEST_F(Files, BadSafetensorsAreNamed) {
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases{
      {"abc", {"3 bytes"}},
      {"version https://git-lfs.github.com/spec/v1\n", {"Git LFS"}},
      {bytes_of<std::uint64_t>({200'000'000}), {"100 MB"}},
      {bytes_of<std::uint64_t>({99}) + "{}", {"truncated"}},
      {with_header("{\"a\":" + std::string(9999, '[')), {"header", "nested"}},
      {with_header("{\"a\": }"), {"header", "column 7"}},
      {with_header("{" + entry("w", "F32", "[5]", 0, 20) + "}"), {"\"w\"", "truncated"}},
      {with_header("{" + entry("w", "F32", "[3]", 0, 8) + "}"), {"\"w\"", "[3]", "8 bytes"}},
      {with_header("{" + entry("w", "F32", "[-1]", 0, 8) + "}"), {"\"w\"", "-1"}},
      {with_header("{" + entry("w", "F32", "[4294967296, 4294967296]", 0, 0) + "}"), {"overflows"}},
      {with_header("{" + entry("v", "F32", "[2]", 0, 8) + "," + entry("w", "F32", "[2]", 4, 12) +
                   "}"),
       {"\"w\"", "overlaps \"v\""}},
  };
  for (const auto& bad : cases) {
    EXPECT_TRUE(throws([&] { load_safetensors(write("bad", bad.first)); }, bad.second));
    EXPECT_TRUE(throws([&] { load_safetensors(folder / "bad"); }, {"/bad: "}));
  }
}

TEST_F(Files, TokenFiles) {
  const auto header = [](int magic, int version, int count) {
    return bytes_of<int>({magic, version, count}) + std::string(1012, '\0');
  };
  const auto all = [&](const std::string& bytes, std::int64_t vocab = 100000) {
    const data::TokenFile file(write("tokens", bytes));
    return file.read(0, file.size(), vocab);
  };
  const std::string narrow = bytes_of<std::uint16_t>({7, 65535});
  EXPECT_EQ(all(narrow), (Ids{7, 65535}));
  EXPECT_EQ(all(header(20240520, 1, 2) + narrow), (Ids{7, 65535}));
  EXPECT_EQ(all(header(20240801, 7, 2) + bytes_of<int>({7, 70000})), (Ids{7, 70000}));
  EXPECT_TRUE(throws([&] { all(narrow, 50257); }, {"tokens", "65535", "position 1", "50257"}));
  EXPECT_TRUE(throws([&] { all(header(20240520, 1, 3) + narrow); }, {"promises 3"}));
  EXPECT_TRUE(throws([&] { all(header(20240520, 2, 2) + narrow); }, {"version 2"}));
  EXPECT_TRUE(throws([&] { all("abc"); }, {"3 bytes"}));
  EXPECT_TRUE(throws([&] { all(""); }, {"empty"}));
  EXPECT_TRUE(throws([&] { all(fmt::format("{:100}", "some prose")); }, {"text"}));
}

CachedSequence sequence(std::int64_t length, std::int64_t k) {
  return {randint(0, 9, {length}), randint(0, 9, {length, k}), -rand({length, k}), -rand({length})};
}

TEST_F(Files, CacheGoesOnFromItsLastWholeShard) {
  const data::CacheInfo info{9, 0.7, "source"};
  const std::vector all{sequence(3, 2), sequence(2, 1), sequence(7, 2), sequence(1, 2),
                        sequence(4, 3)};
  {
    CacheWriter interrupted(folder, info, 4);
    for (int i = 0; i < 4; ++i) interrupted.add(all[i]);
  }
  EXPECT_TRUE(throws([&] { TeacherCache{folder}; }, {"shard-00002", "missing"}));
  EXPECT_TRUE(throws([&] { CacheWriter(folder, {9, 0.7, "other"}); }, {"another source"}));
  CacheWriter writer(folder, info, 4);
  ASSERT_EQ(writer.size(), 3);
  for (int i = 3; i < 5; ++i) writer.add(all[i]);
  writer.finish();

  const TeacherCache cache(folder);
  EXPECT_TRUE(cache.info() == info);
  ASSERT_EQ(cache.size(), 5);
  for (int i = 0; i < 5; ++i) {
    const CachedSequence read = cache.read(i);
    EXPECT_EQ(values(read.tokens), values(all[i].tokens));
    EXPECT_EQ(values(read.tail_logprob), values(all[i].tail_logprob));
    EXPECT_EQ(values(narrow(read.logprobs, 1, 0, all[i].ids.size(1))), values(all[i].logprobs));
    EXPECT_EQ(sum(read.ids >= 0).item<std::int64_t>(), all[i].ids.numel());
  }
  EXPECT_EQ(values(cache.read(2, 5, 2).ids), values(narrow(all[2].ids, 0, 5, 2)));
  EXPECT_TRUE(throws([&] { cache.require(10, 0.7); }, {"vocabulary of 9", "10"}));
  EXPECT_TRUE(throws([&] { cache.require(9, 1); }, {"temperature 0.7"}));
}

TEST_F(Files, CacheOfVersion1StillOpens) {
  const TeacherCache cache(stored / "cache-v1");
  EXPECT_EQ(cache.info().vocab_size, 12);
  ASSERT_EQ(cache.size(), 2);
  EXPECT_EQ(values(cache.read(1).tokens), (Values{4, 5, 6}));
  EXPECT_EQ(values(cache.read(1).ids), (Values{-1, -1, 6, 7, -1, -1}));
  EXPECT_EQ(values(cache.read(1, 1, 1).logprobs), (Values{-0.5, -1.5}));
}

TEST_F(Files, BadCacheIsNamed) {
  const auto altered = [&](const std::function<void(Safetensors&)>& change) {
    Safetensors shard = load_safetensors(stored / "cache-v1/shard-00000.safetensors");
    change(shard);
    save_safetensors(folder / "shard-00000.safetensors", shard);
    TeacherCache(folder).read(1);
  };
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.metadata["version"] = "2"; }); },
                     {"shard-00000", "version 2"}));
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.tensors["offsets"].add_(1); }); }, {"offsets"}));
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.metadata["vocab_size"] = "7"; }); },
                     {"shard-00000", "row 4", "id 7"}));
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.tensors.erase("ids"); }); }, {"ids"}));
}

struct Import : InFolder {
  /// Every line's tokens, ids and log-probabilities, end to end.
  Values read(const std::string& text) const {
    Values all;
    data::read_logprob_lines(write("lines", text), [&](const CachedSequence& s) {
      for (const Tensor& x : {s.tokens, s.ids, s.logprobs})
        std::ranges::copy(values(x), std::back_inserter(all));
    });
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
  };
  for (const auto& bad : cases)
    EXPECT_TRUE(throws([&] { read("\n" + bad.first); }, {"lines:2: ", bad.second}));
  EXPECT_TRUE(throws([&] { read("\r\n"); }, {"empty"}));
}

}  // namespace
}  // namespace fusel::test
