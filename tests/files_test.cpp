// Safetensors, token files, the teacher cache and batches.

#include "support.h"

#include <fmt/core.h>

#include <fstream>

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

TEST_F(Files, CacheCanBeFinishedWhereItWasInterrupted) {
  std::vector all{sequence(5, 2), sequence(2, 2)};
  for (CachedSequence& s : all) s.samples = randint(0, 9, {s.tokens.numel(), 3});
  {
    CacheWriter interrupted(folder, {9}, 4);
    for (const CachedSequence& s : all) interrupted.add(s);
  }
  CacheWriter(folder, {9}, 4).finish();

  const TeacherCache cache(folder);
  ASSERT_EQ(cache.size(), 1);
  EXPECT_EQ(values(cache.read(0).tail_logprob), values(all[0].tail_logprob));
  EXPECT_EQ(values(cache.read(0).samples), values(all[0].samples));
}

TEST_F(Files, CacheOfVersion1StillOpens) {
  const TeacherCache cache(stored / "cache-v1");
  EXPECT_EQ(cache.info().vocab_size, 12);
  ASSERT_EQ(cache.size(), 2);
  EXPECT_EQ(values(cache.read(1).tokens), (Values{4, 5, 6}));
  EXPECT_EQ(values(cache.read(1).ids), (Values{-1, -1, 6, 7, -1, -1}));
  EXPECT_EQ(values(cache.read(1, 1, 1).logprobs), (Values{-0.5, -1.5}));
}

TEST_F(Files, CacheOfVersion2StillOpens) {
  const CachedSequence first = TeacherCache(stored / "cache-v2").read(0);
  EXPECT_EQ(values(first.tokens), (Values{1, 2, 3, 4}));
  EXPECT_EQ(values(first.ids), (Values{-1, -1, 7, 6, 7, 6, -1, -1}));
  EXPECT_EQ(values(first.samples), (Values{-1, -1, -1, 0, 3, 9, 0, 3, 9, -1, -1, -1}));
  EXPECT_TRUE(close(first.tail_logprob, {0, -0.2337387, -0.2267058, 0}, 1e-6));
}

TEST_F(Files, CacheStoresOnlyTheIdOfATokenThatDoesNotCount) {
  CachedSequence given = sequence(7, 2);
  given.samples = randint(0, 9, {7, 3});
  const Tensor counts = from_vector<bool>({false, false, true, true, false, true, false}, {7, 1});
  given.ids = where(counts, given.ids, -1);
  CacheWriter writer(folder, {9});
  writer.add(given);
  writer.add(given);
  EXPECT_TRUE(throws([&] { writer.add(sequence(1, 2)); }, {"3 samples"}));
  writer.finish();
  Safetensors shard = load_safetensors(folder / "shard-00000.safetensors");
  for (const char* name : {"ids", "logprobs", "tail_logprob", "samples"})
    EXPECT_EQ(shard.tensors[name].size(0), 6) << name;

  const TeacherCache cache(folder);
  for (std::int64_t first = 0; first <= 7; ++first) {
    for (std::int64_t count = 0; first + count <= 7; ++count) {
      const auto part = [&](const Tensor& x) { return values(slice(x, 0, first, first + count)); };
      const CachedSequence read = cache.read(1, first, count);
      EXPECT_EQ(values(read.tokens), part(given.tokens));
      EXPECT_EQ(values(read.ids), part(given.ids));
      EXPECT_EQ(values(read.logprobs), part(where(counts, given.logprobs, -inf)));
      EXPECT_EQ(values(read.samples), part(where(counts, given.samples, -1)));
    }
  }
  for (const auto& [runs, complaint] : {std::pair{Ids{2, 2, 3, 4}, "run 1"},
                                        {Ids{9, 6}, "run 0"},
                                        {Ids{-1, 6}, "run 0"},
                                        {Ids{0, 7}, "ids"}}) {
    shard.tensors["runs"] = from_vector(runs, {std::ssize(runs) / 2, 2});
    save_safetensors(folder / "shard-00000.safetensors", shard);
    EXPECT_TRUE(throws([&] { TeacherCache{folder}; }, {"shard-00000", complaint}));
  }
}

TEST_F(Files, BadCacheIsNamed) {
  const auto altered = [&](const std::function<void(Safetensors&)>& change) {
    Safetensors shard = load_safetensors(stored / "cache-v1/shard-00000.safetensors");
    change(shard);
    save_safetensors(folder / "shard-00000.safetensors", shard);
    TeacherCache(folder).read(1);
  };
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.metadata["version"] = "3"; }); },
                     {"shard-00000", "version 3"}));
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.tensors["offsets"].add_(1); }); }, {"offsets"}));
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.metadata["vocab_size"] = "7"; }); },
                     {"shard-00000", "row 4", "id 7"}));
  EXPECT_TRUE(throws([&] { altered([](auto& s) { s.tensors.erase("ids"); }); }, {"ids"}));
}

TEST_F(Files, NumPyArraysAndWideIds) {
  const auto all = [&](const std::string& bytes, std::optional<int> bits = {}) {
    const data::TokenFile file(write("tokens", bytes), bits);
    return file.read(0, file.size(), 1 << 20);
  };
  const auto npy = [](const char* type, const char* shape, const char* fortran = "False") {
    const std::string header = fmt::format(
        "{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}\n", type, fortran, shape);
    return std::string("\x93NUMPY\x01\0", 8) +
           bytes_of<std::uint16_t>({static_cast<std::uint16_t>(header.size())}) + header;
  };
  const Ids expected{7, 300, 70000, 25, 9, 4000};
  const std::string wide = bytes_of<std::int32_t>({7, 300, 70000, 25, 9, 4000}),
                    widest = bytes_of(expected);
  EXPECT_EQ(all(wide, 32), expected);
  EXPECT_EQ(all(widest, 64), expected);
  EXPECT_EQ(all(wide, 16).size(), 12);
  EXPECT_EQ(all(npy("<u4", "(6,)") + wide), expected);
  EXPECT_EQ(all(npy("<i8", "(2, 3)") + widest), expected);
  EXPECT_EQ(all(bytes_of<std::uint16_t>({0, 1, 1, 0, 2, 1, 0, 2})).size(), 8);
  for (const auto& bad : std::vector<std::pair<std::string, std::string>>{
           {wide, "--token-bits 32"},
           {widest, "--token-bits 64"},
           {npy("<f4", "(6,)") + wide, "<f4"},
           {npy(">i4", "(6,)") + wide, "little-endian"},
           {npy("<i4", "(7,)") + wide, "promises 7"},
           {npy("<i4", "(2, 3)", "True") + wide, "Fortran"},
           {npy("<i4", "(1,)") + bytes_of<int>({-100}), "token -100"},
           {"\x1f\x8b\x08\x01", "gzip"},
           {"PK\x03\x04", ".npz"},
           {with_header("{\"a\": 1}"), "safetensors"},
           {"Hello!", "fusel-prepare"},
           {fmt::format("{}{}{}", "没有空格的文字", "没有空格的文字",
                        "没有空格的文字没有空格的文字"),
            "text"}}) {
    EXPECT_TRUE(throws([&] { all(bad.first); }, {"/tokens: ", bad.second}));
  }
}

TEST_F(Files, NoFlippedBitOfAShardGoesUnnoticed) {
  const CachedSequence original = sequence(3, 2);
  CacheWriter writer(folder, {9, 1, "source"}, 4, {{"tokenizer.model", "\xff\x01"}});
  writer.add(original);
  writer.finish();
  const std::string checksum = TeacherCache(folder).checksum();
  EXPECT_EQ(TeacherCache(folder).teacher_files().at("tokenizer.model"), "\xff\x01");
  EXPECT_EQ(load_safetensors(folder / "shard-00000.safetensors").tensors.size(), 6);

  std::stringstream whole;
  whole << std::ifstream(folder / "shard-00000.safetensors").rdbuf();
  const std::string bytes = whole.str();
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    std::string damaged = bytes;
    damaged[i] = static_cast<char>(damaged[i] ^ 1 << i % 8);
    write("shard-00000.safetensors", damaged);
    // A flip in the checksum's own name leaves a file without one, whose tensors are whole.
    const std::size_t name = bytes.find("fusel_checksum");
    if (i >= name && i < name + 14) continue;
    try {
      EXPECT_EQ(TeacherCache(folder).checksum(), checksum) << "byte " << i;
      EXPECT_LT(i, bytes.rfind("]}}")) << "a flip in a tensor was accepted";
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("shard-00000"), std::string::npos);
    }
  }
}

TEST_F(Files, CacheHasOneWriterAndReplacesOnlyItsOwnShards) {
  {
    const CacheWriter first(folder, {9});
    EXPECT_TRUE(throws([&] { CacheWriter(folder, {9}); }, {"another run"}));
  }
  save_safetensors(folder / "shard-00002.safetensors", {{{"weight", ones({1})}}});
  EXPECT_TRUE(throws([&] { CacheWriter(folder, {9}); }, {"shard-00002", "not a shard"}));
}

TEST_F(Files, CacheKeepsFewShardsMapped) {
  constexpr int count = 5000;
  Safetensors shard = load_safetensors(stored / "cache-v1/shard-00000.safetensors");
  std::stringstream whole;
  shard.metadata["last"] = "false";
  shard.metadata["shard"] = "0####";
  save_safetensors(folder / "model", shard);
  whole << std::ifstream(folder / "model").rdbuf();
  for (int i = 0; i < count; ++i) {
    std::string bytes = whole.str();
    bytes.replace(bytes.find("0####"), 5, fmt::format("{:05}", i));
    if (i == count - 1) bytes.replace(bytes.find("\"false\""), 7, "\"true\" ");
    write(fmt::format("shard-{:05}.safetensors", i), bytes);
  }
  const TeacherCache cache(folder);
  for (int i = 0; i < count; ++i)
    ASSERT_EQ(values(cache.read(2 * i + 1).tokens), (Values{4, 5, 6}));
  std::ifstream maps("/proc/self/maps");
  int mapped = 0;
  for (std::string line; std::getline(maps, line);)
    mapped += line.find(folder / "shard-") != std::string::npos;
  EXPECT_LE(mapped, 4096);
}

TEST_F(Files, BatchesCoverEachWindowOnceInAPass) {
  const data::TokenFile file(write("tokens", bytes_of<std::uint16_t>({20, 21, 22, 23, 24, 25})));
  data::Batches batches(file, {.batch_size = 3, .seq_len = 2});
  const data::Batch batch = batches[4];
  Values labels = values(batch.labels);
  EXPECT_EQ(values(where(batch.labels < 0, 1, batch.labels - batch.tokens)), Values(6, 1));
  std::ranges::sort(labels);
  EXPECT_EQ(labels, (Values{-100, 21, 22, 23, 24, 25}));
  EXPECT_EQ(batch.counted, 5);
  batches[0];
  EXPECT_EQ(values(batches[4].tokens), values(batch.tokens));

  const data::Batch cached = data::Batches(TeacherCache(stored / "cache-v1"), {.batch_size = 2})[0];
  EXPECT_EQ(cached.counted, 3);  // The teacher says nothing of one of the four rows.
  EXPECT_EQ(cached.ids.shape(), (Shape{2, 2, 2}));
}

}  // namespace
}  // namespace fusel::test
