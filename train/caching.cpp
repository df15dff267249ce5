#include <fusel/data/detail/shards.h>
#include <fusel/train/detail/progress.h>
#include <fusel/train/detail/upgrade.h>

#include <random>
#include <regex>

namespace fusel::training {
namespace {

/// A sequence's draws depend on its tokens alone, and not on the batch, the rank or an
/// interruption.
Tensor sampling_offsets(const Tensor& tokens, const std::vector<Int>& documents) {
  const std::vector<Int> ids = tokens.to_vector<Int>();
  std::vector<float> offsets;
  for (const Int length :
       documents.empty() ? std::vector(tokens.size(0), tokens.size(1)) : documents) {
    std::seed_seq seed(ids.begin() + std::ssize(offsets),
                       ids.begin() + std::ssize(offsets) + length);
    std::mt19937 random(seed);
    for (Int i = 0; i < length; ++i)
      offsets.push_back(static_cast<float>(random() >> 8) * 0x1p-24F);
  }
  return from_vector(offsets, tokens.shape());
}

/// Runs a teacher on one batch after another. Every rank pushes all batches, and runs one of each
/// round. The first rank checks and writes a round while the devices work on the next one.
class TopKQueue {
 public:
  /// It gets the batch's tokens and the teacher's top k, on the CPU of the first rank.
  using Store = std::function<void(const data::CachedSequence& batch)>;

  TopKQueue(const nn::Decoder& teacher, const InferenceOptions& options, const CacheOptions& to)
      : teacher_(teacher), o_(options), to_(to) {}

  /// `tokens` are on the CPU.
  void push(Tensor tokens, std::vector<Int> documents, Store store) {
    filling_.batches.push_back({std::move(tokens), std::move(documents), std::move(store)});
    if (std::ssize(filling_.batches) == o_.ranks.size()) advance();
  }

  void flush() {
    while (!filling_.batches.empty() || !running_.batches.empty()) advance();
  }

 private:
  struct Work {
    Tensor tokens;
    std::vector<Int> documents;
    Store store;
  };
  /// One batch for each rank, or fewer at the end. The results are [ranks, most rows, ...].
  struct Round {
    std::vector<Work> batches{};
    std::vector<Tensor> parts{};  // as teacher_parts lists them
  };

  void advance() {
    Round done = std::exchange(running_, std::exchange(filling_, {}));
    const bool writes = o_.ranks.is_first() && !done.batches.empty();
    for (Tensor& x : done.parts) x = writes ? x.to(Device::cpu()) : Tensor{};
    // The ranks agree on errors here, where the devices are idle and nothing bad is yet written.
    o_.ranks.sum();
    if (!running_.batches.empty()) run(running_);
    if (writes) o_.ranks.attempt([&] { write(done); });
  }

  void run(Round& round) const {
    const dist::Ranks& ranks = o_.ranks;
    const Int k = std::min(to_.top_k, teacher_.vocab_size());  // top_k() refuses a larger one.
    Int rows = 0;
    for (const Work& batch : round.batches) rows = std::max(rows, batch.tokens.numel());
    round.parts = {empty({ranks.size(), rows, k}, DType::i32, o_.device),
                   empty({ranks.size(), rows, k}, DType::f32, o_.device),
                   empty({ranks.size(), rows}, DType::f32, o_.device)};
    if (to_.samples > 0)
      round.parts.push_back(empty({ranks.size(), rows, to_.samples}, DType::i32, o_.device));
    const auto own = [&](const Tensor& all) { return select(all, 0, ranks.rank()); };
    const auto teach = [&] {
      if (ranks.rank() >= std::ssize(round.batches)) return;
      const Work& batch = round.batches[ranks.rank()];
      const TopK top =
          top_k(teacher_.head(batch.tokens.to(o_.device), batch.documents), to_.top_k,
                {.temperature = to_.temperature,
                 .samples = to_.samples,
                 .offsets =
                     to_.samples > 0 ? sampling_offsets(batch.tokens, batch.documents) : Tensor{}});
      const std::array found{top.ids, top.logprobs, top.tail_logprob, top.samples};
      for (std::size_t i = 0; i < round.parts.size(); ++i)
        narrow(own(round.parts[i]), 0, 0, batch.tokens.numel()).copy_(flatten(found[i], 0, 1));
    };
    ranks.attempt([&] { with_memory_advice(teach); });
    for (const Tensor& all : round.parts) ranks.all_gather(all, own(all));
  }

  static void write(const Round& round) {
    for (Int rank = 0; const Work& batch : round.batches) {
      const Int rows = batch.tokens.size(0), time = batch.tokens.size(1);
      const auto own = [&](const Tensor& all) {
        const Tensor found = narrow(select(all, 0, rank), 0, 0, rows * time);
        return view(found, all.dim() == 3 ? Shape{rows, time, all.size(2)} : Shape{rows, time});
      };
      data::CachedSequence found{batch.tokens};
      for (std::size_t i = 0; i < round.parts.size(); ++i)
        found.*data::teacher_parts[i].member = own(round.parts[i]);
      batch.store(found);
      ++rank;
    }
  }

  const nn::Decoder& teacher_;
  const InferenceOptions& o_;
  const CacheOptions& to_;
  Round filling_, running_;
};

void show(Progress& progress, Int done, Int total, Int first, const char* unit) {
  progress.show(done, fmt::format("{}/{} {}, {:.0f} a second", done, total, unit,
                                  static_cast<double>(done - first) / progress.seconds()));
}

void cache_stream(const data::TokenFile& tokens, const data::BatchOptions& batching,
                  TopKQueue& queue, data::CacheWriter* writer, Int stored) {
  const Int total = batching.max_tokens, added = tokens.provenance().bos_id ? 1 : 0;
  const Int first = std::min(total, stored * (batching.seq_len - added));
  if (first > 0) say("the cache has {} of the {} tokens already\n", first, total);
  Int done = first;
  Progress progress(first, total);
  const auto store = [&](const data::CachedSequence& batch) {
    for (Int i = 0; i < batch.tokens.size(0); ++i) {
      data::CachedSequence row{select(batch.tokens, 0, i)};
      for (const data::TeacherPart& part : data::teacher_parts) {
        if (const Tensor& x = batch.*part.member; x.defined()) row.*part.member = select(x, 0, i);
      }
      writer->add(row);
    }
    show(progress, done += batch.tokens.numel() - added * batch.tokens.size(0), total, first,
         "tokens");
  };
  data::for_each_batch(tokens, stored, batching,
                       [&](const Tensor& batch) { queue.push(batch, {}, store); });
  queue.flush();
}

/// A document of a packed batch, with its last label as one more token. The teacher says nothing
/// where there is no label.
data::CachedSequence document_at(const data::CachedSequence& batch, const Tensor& labels, Int first,
                                 Int length) {
  const auto own = [&](const Tensor& x) { return narrow(flatten(x, 0, 1), 0, first, length); };
  data::CachedSequence document{cat({own(batch.tokens), narrow(own(labels), 0, length - 1, 1)})};
  const Tensor counts = own(labels) >= 0;
  for (const data::TeacherPart& part : data::teacher_parts) {
    const Tensor& x = batch.*part.member;
    if (!x.defined()) continue;
    const Tensor blank = full_like(narrow(own(x), 0, 0, 1), part.blank);
    document.*part.member =
        cat({where(x.dim() == 3 ? unsqueeze(counts, 1) : counts, own(x), blank), blank});
  }
  return document;
}

/// The documents are stored in the order of their rows, which does not depend on --batch.
void cache_documents(const data::Batches& batches, Int batch_size, TopKQueue& queue,
                     data::CacheWriter* writer, Int stored) {
  if (stored > 0) say("the cache has {} sequences already\n", stored);
  std::optional<Progress> progress;
  for (Int row = 0, first_row = 0; row < batches.rows();) {
    const data::Batch batch = batches.in_order(row, batch_size);
    const std::vector<Int> labels = batch.labels.to_vector<Int>();
    std::vector<std::pair<Int, Int>> wanted;
    for (Int first = 0; const Int length : batch.documents) {
      // A document ends in a label, and padding does not.
      if (labels[first + length - 1] >= 0 && stored-- <= 0) wanted.emplace_back(first, length);
      first += length;
    }
    if (!wanted.empty() && !progress) progress.emplace(first_row = row, batches.rows());
    row += batch.tokens.size(0);
    if (wanted.empty()) continue;
    queue.push(batch.tokens, batch.documents,
               [&, wanted, row, first_row, batch](const data::CachedSequence& found) {
                 for (const auto& [first, length] : wanted)
                   writer->add(document_at(found, batch.labels, first, length));
                 show(*progress, row, batches.rows(), first_row, "rows");
               });
  }
  queue.flush();
}

/// Opens the cache under a name that has all that decides its content.
std::unique_ptr<data::CacheWriter> open_cache(const InferenceOptions& o, const CacheOptions& to,
                                              const data::TokenFile& tokens,
                                              const data::BatchOptions& batching,
                                              const data::Packing& packing) {
  const std::optional<data::CacheInfo> begun = data::cache_info(to.out);
  const bool is_version_1 = begun && !begun->source.starts_with("teacher xxh3:");
  const std::string source = fmt::format(
      "teacher {} in {}{}, {} tokens of {}, windows of {}, top {}{}",
      is_version_1 ? version_1_hash(o.model) : "xxh3:" + model_hash(o.model), to_string(o.dtype),
      o.fp8_teacher ? ", layers in fp8" : "", batching.max_tokens,
      is_version_1 ? version_1_hash(o.tokens, o.token_bits)
                   : fmt::format("{} in xxh3:{}", tokens.size(), tokens.checksum()),
      batching.seq_len, to.top_k, to.samples > 0 ? fmt::format(" and {} samples", to.samples) : "");
  data::CacheInfo info{batching.vocab_size, to.temperature, source, tokens.documents() > 0};
  // A cache of cut documents without this mark has windows that do not see their prompts.
  const bool cuts = packing.cut + packing.left_out > 0, is_unmarked = cuts && begun == info;
  if (cuts && !is_unmarked) info.source += ", overlapping";
  auto writer = std::make_unique<data::CacheWriter>(
      to.out, info, to.shard_rows, tokenizer_of(tokens, Tokenizer::read(o.model)).files);
  if (is_unmarked && !writer->finished())
    fail("{}: this cache has cut long documents off their prompts; choose another --out", to.out);
  return writer;
}

}  // namespace

std::string recipe_of_cache(const std::string& out) {
  const std::optional<data::CacheInfo> begun = data::cache_info(out);
  const std::regex named(
      R"(teacher \S+ in (\w+), .*, windows of (\d+), top (\d+)(?: and (\d+) samples)?.*)");
  std::smatch found;
  if (!begun || !std::regex_match(begun->source, found, named)) return "{}";
  return fmt::format(
      R"({{"--dtype": "{}", "--seq-len": {}, "--top-k": {}, "--samples": {}, "--temperature": {}, )"
      R"("--teacher-dtype": {}}})",
      found.str(1), found.str(2), found.str(3), found[4].matched ? found.str(4) : "0",
      begun->temperature,
      begun->source.find("layers in fp8") != std::string::npos ? R"("fp8")" : "null");
}

Written make_cache(const InferenceOptions& o, const CacheOptions& to) {
  const dist::Ranks& ranks = o.ranks;
  std::unique_ptr<data::TokenFile> tokens;
  data::BatchOptions batching;
  std::optional<data::Batches> packed;
  std::unique_ptr<nn::Decoder> teacher;
  std::unique_ptr<data::CacheWriter> writer;  // Only the first rank has one.
  ranks.on_all([&] {
    if (to.top_k + to.samples > max_top_k)
      fail("--top-k and --samples may come to {} at most", max_top_k);
    tokens = std::make_unique<data::TokenFile>(o.tokens, o.token_bits);
    const nn::ModelSpec spec = read_config(o.model, o.fp8_teacher);
    batching = plan_inference({spec}, *tokens, o);
    batching.device = Device::cpu();  // The queue moves what the teacher needs.
    require_positions(spec, "teacher", std::min(batching.seq_len, batching.max_tokens),
                      batching.seq_len);
    if (!o.allow_tokenizer_mismatch) require_same_ids(*tokens, Tokenizer::read(o.model));
    tokens->require_below(spec.vocab_size);
    if (tokens->documents() > 0) packed.emplace(*tokens, batching);
    refuse_model_in(to.out);
    teacher = load_teacher(o);
    if (ranks.is_first())
      writer = open_cache(o, to, *tokens, batching,
                          packed ? packed->packing().value() : data::Packing{});
  });
  ranks.require_same([&] {
    return fmt::format("{} {} {} {} {} {} {}", model_hash(o.model), tokens->checksum(),
                       to_string(o.dtype), batching.seq_len, to.top_k, to.samples, to.temperature);
  });
  batching.batch_size = ranks.from_first([&] { return batching.batch_size; });
  const Int stored = ranks.from_first([&] { return writer->size(); });
  if (ranks.from_first([&] { return writer->finished(); }) == 0) {
    if (o.on_start && ranks.is_first()) o.on_start();
    if (packed) say("{}", describe_packing(*packed));
    const NoGrad no_grad;
    TopKQueue queue(*teacher, o, to);
    packed ? cache_documents(*packed, batching.batch_size, queue, writer.get(), stored)
           : cache_stream(*tokens, batching, queue, writer.get(), stored);
  }
  return {ranks.from_first([&] { return writer->finish(), writer->size(); }), batching.max_tokens};
}

}  // namespace fusel::training
