#include <fusel/data/detail/shards.h>
#include <fusel/train/detail/upgrade.h>

#include <random>
#include <regex>

namespace fusel::training {
namespace {

/// A sequence's draws depend on its tokens alone, and not on the batch, the rank or an
/// interruption.
Tensor sampling_offsets(const data::Batch& batch) {
  const Tensor& tokens = batch.tokens;
  const std::vector<Int> ids = tokens.to_vector<Int>();
  std::vector<float> offsets;
  for (const Int length :
       batch.documents.empty() ? std::vector(tokens.size(0), tokens.size(1)) : batch.documents) {
    std::seed_seq seed(ids.begin() + std::ssize(offsets),
                       ids.begin() + std::ssize(offsets) + length);
    std::mt19937 random(seed);
    for (Int i = 0; i < length; ++i)
      offsets.push_back(static_cast<float>(random() >> 8) * 0x1p-24F);
  }
  return from_vector(offsets, tokens.shape());
}

/// Makes a document's last label one more token. The teacher says nothing where there is no label.
void end_in_label(data::CachedSequence& document, const Tensor& labels) {
  document.tokens = cat({document.tokens, narrow(labels, 0, -1, 1)});
  const Tensor counts = labels >= 0;
  for (const data::TeacherPart& part : data::teacher_parts) {
    Tensor& x = document.*part.member;
    if (!x.defined()) continue;
    const Tensor blank = full_like(narrow(x, 0, 0, 1), part.blank);
    x = cat({where(x.dim() == 2 ? unsqueeze(counts, 1) : counts, x, blank), blank});
  }
}

/// Runs a teacher on one batch after another. Every rank pushes all batches, and runs one of each
/// round. The first rank checks and writes a round while the devices work on the next one.
class TopKQueue {
 public:
  struct Work {
    data::Batch batch;                  // on the CPU, and without labels if it is of a stream
    std::vector<data::Span> sequences;  // the positions to store, with the rows end to end
    data::Span share;                   // of the queue's `total`
  };

  /// Only the first rank has a writer.
  TopKQueue(const nn::Decoder& teacher, const InferenceOptions& options, const CacheOptions& to,
            data::CacheWriter* writer, Int total, const char* unit)
      : teacher_(teacher), o_(options), to_(to), writer_(writer), total_(total), unit_(unit) {}

  void push(Work work) {
    if (!progress_) progress_ = std::make_unique<Progress>(first_ = work.share.first, total_);
    filling_.push_back(std::move(work));
    if (std::ssize(filling_) == o_.ranks.size()) advance();
  }
  void flush() {
    while (!filling_.empty() || !running_.empty()) advance();
  }

 private:
  void advance() {
    const std::vector<Work> done = std::exchange(running_, std::exchange(filling_, {}));
    std::vector<Tensor> parts = std::exchange(parts_, {});
    for (Tensor& x : parts) x = writer_ != nullptr ? x.to(Device::cpu()) : Tensor{};
    // The ranks agree on errors here, where the devices are idle and nothing bad is yet written.
    o_.ranks.sum();
    if (!running_.empty()) run();
    for (Int rank = 0; writer_ != nullptr && rank < std::ssize(done); ++rank)
      o_.ranks.attempt([&] { write(done[rank], parts, rank); });
  }

  void run() {
    const dist::Ranks& ranks = o_.ranks;
    const Int k = std::min(to_.top_k, teacher_.vocab_size());  // top_k() refuses a larger one.
    Int rows = 0;
    for (const Work& work : running_) rows = std::max(rows, work.batch.tokens.numel());
    parts_ = {empty({ranks.size(), rows, k}, DType::i32, o_.device),
              empty({ranks.size(), rows, k}, DType::f32, o_.device),
              empty({ranks.size(), rows}, DType::f32, o_.device)};
    if (to_.samples > 0)
      parts_.push_back(empty({ranks.size(), rows, to_.samples}, DType::i32, o_.device));
    const auto own = [&](const Tensor& all) { return select(all, 0, ranks.rank()); };
    const auto teach = [&] {
      if (ranks.rank() >= std::ssize(running_)) return;
      const data::Batch& batch = running_[ranks.rank()].batch;
      const TopK top = top_k(teacher_.head(batch.tokens.to(o_.device), batch.documents), to_.top_k,
                             {.temperature = to_.temperature,
                              .samples = to_.samples,
                              .offsets = to_.samples > 0 ? sampling_offsets(batch) : Tensor{}});
      const std::array found{top.ids, top.logprobs, top.tail_logprob, top.samples};
      for (std::size_t i = 0; i < parts_.size(); ++i)
        narrow(own(parts_[i]), 0, 0, batch.tokens.numel()).copy_(flatten(found[i], 0, 1));
    };
    ranks.attempt([&] { with_memory_advice(teach); });
    for (const Tensor& all : parts_) ranks.all_gather(all, own(all));
  }

  void write(const Work& work, const std::vector<Tensor>& parts, Int rank) {
    for (const data::Span span : work.sequences) {
      const auto own = [&](const Tensor& x) { return narrow(x, 0, span.first, span.count); };
      data::CachedSequence sequence{own(flatten(work.batch.tokens))};
      for (std::size_t i = 0; i < parts.size(); ++i)
        sequence.*data::teacher_parts[i].member = own(select(parts[i], 0, rank));
      if (work.batch.labels.defined()) end_in_label(sequence, own(flatten(work.batch.labels)));
      writer_->add(sequence);
    }
    const Int done = work.share.first + work.share.count;
    progress_->show(done, fmt::format("{}/{} {}, {:.0f} a second", done, total_, unit_,
                                      static_cast<double>(done - first_) / progress_->seconds()));
  }

  const nn::Decoder& teacher_;
  const InferenceOptions& o_;
  const CacheOptions& to_;
  data::CacheWriter* writer_;
  Int total_, first_ = 0;
  const char* unit_;
  std::unique_ptr<Progress> progress_;
  std::vector<Work> filling_, running_;  // A round has a batch for each rank, or fewer at the end.
  std::vector<Tensor> parts_;  // [ranks, most rows, ...] of running_, as teacher_parts lists them
};

/// The windows share no token. The last may be shorter, and then comes alone.
void cache_stream(const data::TokenFile& tokens, const data::BatchOptions& o, TopKQueue& queue,
                  Int stored) {
  const std::optional<Int>& bos = tokens.provenance().bos_id;
  const Int stride = o.seq_len - (bos ? 1 : 0), total = o.max_tokens;
  if (stride < 1) fail("--seq-len 1 leaves no room after the BOS");
  if (stored > 0)
    say("the cache has {} of the {} tokens already\n", std::min(total, stored * stride), total);
  for (Int at = stored * stride; at < total;) {
    const Int count = std::min(stride, total - at), time = count + (bos ? 1 : 0),
              rows = std::min(o.batch_size, (total - at) / count);
    std::vector<Int> ids;
    std::vector<data::Span> windows;
    for (Int row = 0; row < rows; ++row) {
      windows.push_back({row * time, time});
      if (bos) ids.push_back(*bos);
      std::ranges::copy(tokens.read(at + row * count, count, o.vocab_size),
                        std::back_inserter(ids));
    }
    queue.push({{from_vector(ids, {rows, time})}, windows, {at, rows * count}});
    at += rows * count;
  }
}

/// The documents are stored in the order of their rows, which does not depend on --batch.
void cache_documents(const data::Batches& batches, Int batch_size, TopKQueue& queue, Int stored) {
  if (stored > 0) say("the cache has {} sequences already\n", stored);
  for (Int row = 0; row < batches.rows(); row += batch_size) {
    const data::Batch batch = batches.in_order(row, batch_size);
    const std::vector<Int> labels = batch.labels.to_vector<Int>();
    std::vector<data::Span> wanted;
    for (Int first = 0; const Int length : batch.documents) {
      // A document ends in a label, and padding does not.
      if (labels[first + length - 1] >= 0 && stored-- <= 0) wanted.push_back({first, length});
      first += length;
    }
    if (!wanted.empty()) queue.push({batch, wanted, {row, batch.tokens.size(0)}});
  }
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
    return fmt::format("{} {} {} {} {} {} {} {}", model_hash(o.model), tokens->checksum(),
                       to_string(o.dtype), o.fp8_teacher, batching.seq_len, to.top_k, to.samples,
                       to.temperature);
  });
  batching.batch_size = ranks.from_first([&] { return batching.batch_size; });
  const Int stored = ranks.from_first([&] { return writer->size(); });
  if (ranks.from_first([&] { return writer->finished(); }) == 0) {
    if (o.on_start && ranks.is_first()) o.on_start();
    if (packed) say("{}", describe_packing(*packed));
    const NoGrad no_grad;
    TopKQueue queue(*teacher, o, to, writer.get(), packed ? packed->rows() : batching.max_tokens,
                    packed ? "rows" : "tokens");
    packed ? cache_documents(*packed, batching.batch_size, queue, stored)
           : cache_stream(*tokens, batching, queue, stored);
    queue.flush();
  }
  return {ranks.from_first([&] { return writer->finish(), writer->size(); }), batching.max_tokens};
}

}  // namespace fusel::training
