#include "output_folder.h"
#include "progress.h"

namespace distill {
namespace {

/// Names all that decides a cache's content. A cache that was begun with the sampled hashes keeps
/// its name, so that it can be finished.
std::string source_of(const Settings& s, const data::TokenFile& tokens, Int total) {
  const auto named = [&](const std::string& teacher, const std::string& file) {
    return fmt::format("teacher {} in {}, {} tokens of {}, windows of {}, top {}", teacher,
                       to_string(s.dtype), total, file, s.seq_len, s.top_k);
  };
  const std::optional<data::CacheInfo> begun = data::cache_info(s.out);
  if (begun && !begun->source.starts_with("teacher xxh3:"))
    return named(sampled_hash(s.teacher), sampled_hash(s.tokens, s.token_bits));
  return named("xxh3:" + model_hash(s.teacher),
               fmt::format("{} in xxh3:{}", tokens.size(), tokens.checksum()));
}

/// Runs the teacher on one batch after another. A batch is checked and written while the device
/// works on the next one.
class Pipeline {
 public:
  /// It gets the batch's tokens and the teacher's top k, on the CPU.
  using Store = std::function<void(const data::CachedSequence& batch)>;

  Pipeline(const nn::Decoder& teacher, const Settings& settings)
      : teacher_(teacher), s_(settings) {}

  void push(const Tensor& tokens, const std::vector<Int>& documents, Store store) {
    const std::function<void()> write = take();
    const TopK top = top_k(teacher_.head(tokens.to(s_.device), documents), s_.top_k,
                           {.temperature = s_.objective.temperature});
    queued_ = {tokens, top.ids.to(DType::i32), top.logprobs, top.tail_logprob};
    store_ = std::move(store);
    write();
  }

  void flush() { take()(); }

 private:
  /// Waits for the queued batch, and gives the work of writing it.
  std::function<void()> take() {
    if (!store_) return [] {};
    const auto host = [](const Tensor& x) { return x.to(Device::cpu()); };
    const data::CachedSequence ready{host(queued_.tokens), host(queued_.ids),
                                     host(queued_.logprobs), host(queued_.tail_logprob)};
    queued_ = {};
    return [ready, store = std::exchange(store_, nullptr)] { store(ready); };
  }

  const nn::Decoder& teacher_;
  const Settings& s_;
  data::CachedSequence queued_;
  Store store_;
};

void show(Progress& progress, Int done, Int total, Int first, const char* unit) {
  progress.show(done, fmt::format("{}/{} {}, {:.0f} a second", done, total, unit,
                                  static_cast<double>(done - first) / progress.seconds()));
}

void cache_stream(const data::TokenFile& tokens, Int total, const data::BatchOptions& batching,
                  Pipeline& pipeline, data::CacheWriter& writer) {
  const Int first = std::min(total, writer.size() * batching.seq_len);
  if (first > 0) say("the cache has {} of the {} tokens already\n", first, total);
  Int done = first;
  Progress progress(first, total);
  const auto store = [&](const data::CachedSequence& batch) {
    for (Int i = 0; i < batch.tokens.size(0); ++i) {
      const auto row = [i](const Tensor& x) { return select(x, 0, i); };
      writer.add({row(batch.tokens), row(batch.ids), row(batch.logprobs), row(batch.tail_logprob)});
    }
    show(progress, done += batch.tokens.numel(), total, first, "tokens");
  };
  data::for_each_batch(tokens, first, total, batching,
                       [&](const Tensor& batch) { pipeline.push(batch, {}, store); });
  pipeline.flush();
}

/// A document of a packed batch, with its last label as one more token. The teacher says nothing
/// where there is no label.
data::CachedSequence document_at(const data::CachedSequence& batch, const Tensor& labels, Int first,
                                 Int length) {
  const auto own = [&](const Tensor& x) { return narrow(flatten(x, 0, 1), 0, first, length); };
  const auto taught = [&](const Tensor& x, double otherwise) {
    const Tensor counts = own(labels) >= 0, nothing = full_like(narrow(own(x), 0, 0, 1), otherwise);
    return cat({where(x.dim() == 3 ? unsqueeze(counts, 1) : counts, own(x), nothing), nothing});
  };
  return {cat({own(batch.tokens), narrow(own(labels), 0, length - 1, 1)}), taught(batch.ids, -1),
          taught(batch.logprobs, -std::numeric_limits<double>::infinity()),
          taught(batch.tail_logprob, 0)};
}

/// The documents are stored in the order of their rows, which does not depend on --batch.
void cache_documents(const data::Batches& batches, Pipeline& pipeline, data::CacheWriter& writer) {
  Int stored = writer.size();
  if (stored > 0) say("the cache has {} sequences already\n", stored);
  std::optional<Progress> progress;
  for (Int row = 0, first_row = 0; row < batches.rows();) {
    const data::Batch batch = batches.in_order(row);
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
    pipeline.push(batch.tokens, batch.documents,
                  [&, wanted, row, first_row, batch](const data::CachedSequence& found) {
                    for (const auto& [first, length] : wanted)
                      writer.add(document_at(found, batch.labels, first, length));
                    show(*progress, row, batches.rows(), first_row, "rows");
                  });
  }
  pipeline.flush();
}

}  // namespace

void make_cache(const Settings& s) {
  const data::TokenFile tokens(s.tokens, s.token_bits);
  const nn::ModelSpec spec = read_config(s.teacher);
  const Int total = std::min(tokens.size(), s.max_tokens.value_or(INT64_MAX));
  const Tokenizer tokenizer = Tokenizer::read(s.teacher);
  require_room_to_run({spec}, total, s);
  require_same_ids(tokens, tokenizer, s);
  tokens.require_below(spec.vocab_size);
  data::BatchOptions batching = s.batching(spec.vocab_size, total);
  batching.device = Device::cpu();  // The pipeline moves what the teacher needs.
  std::optional<data::Batches> packed;
  if (tokens.documents() > 0) packed.emplace(tokens, batching);
  refuse_model_in(s.out);
  const auto teacher = nn::Decoder::load(s.teacher, s.dtype, s.device);
  data::CacheWriter writer(
      s.out,
      {spec.vocab_size, s.objective.temperature, source_of(s, tokens, total), packed.has_value()},
      s.shard_rows, tokenizer.files);
  announce_device(s);
  if (packed) announce_packing(s.tokens, *packed);

  const NoGrad no_grad;
  Pipeline pipeline(*teacher, s);
  with_memory_advice([&] {
    packed ? cache_documents(*packed, pipeline, writer)
           : cache_stream(tokens, total, batching, pipeline, writer);
  });
  writer.finish();
  fmt::print("{}: {} sequences, {} tokens\n", s.out, writer.size(), total);
}

}  // namespace distill
