#include "batches.h"
#include "progress.h"

namespace distill {

using namespace fusel;

void make_cache(const Settings& s) {
  const data::TokenFile tokens(s.tokens);
  const auto teacher = nn::Decoder::load(s.teacher, s.dtype, s.device);
  const Int vocab = teacher->vocab_size(),
            total = std::min(tokens.size(), s.max_tokens.value_or(INT64_MAX));
  tokens.require_below(vocab);
  const std::string source = fmt::format("teacher {} in {}, {} tokens of {}, windows of {}, top {}",
                                         fingerprint(s.teacher), to_string(s.dtype), total,
                                         fingerprint(s.tokens), s.seq_len, s.top_k);
  data::CacheWriter writer(s.out, {vocab, s.objective.temperature, source}, s.shard_rows);

  const NoGrad no_grad;
  const Int first = std::min(total, writer.size() * s.seq_len);
  if (first > 0) say("{} has {} of the {} tokens already\n", s.out, first, total);
  Int done = first;
  Progress progress(first, total);
  each_batch(tokens, first, total, vocab, s, [&](const Tensor& batch) {
    const TopK top = top_k(teacher->head(batch), s.top_k, {.temperature = s.objective.temperature});
    for (Int i = 0; i < batch.size(0); ++i) {
      writer.add({select(batch, 0, i), select(top.ids, 0, i), select(top.logprobs, 0, i),
                  select(top.tail_logprob, 0, i)});
    }
    done += batch.numel();
    progress.show(done, fmt::format("{}/{} tokens, {:.0f} a second", done, total,
                                    static_cast<double>(done - first) / progress.seconds()));
  });
  writer.finish();
  progress.end_line();
  fmt::print("{}: {} sequences, {} tokens\n", s.out, writer.size(), total);
}

void import_cache(const Settings& s) {
  data::CacheWriter writer(s.out,
                           {s.objective.vocab_size.value_or(0), s.objective.temperature,
                            "import of " + fingerprint(s.input)},
                           s.shard_rows);
  Int sequences = 0, tokens = 0;
  Progress progress(0, 0);
  data::read_logprob_lines(s.input, [&](const data::CachedSequence& sequence) {
    if (sequences++ >= writer.size()) writer.add(sequence);
    tokens += sequence.tokens.numel();
    if (progress.seconds() > 1) progress.show(sequences, fmt::format("{} sequences", sequences));
  });
  writer.finish();
  progress.end_line();
  fmt::print("{}: {} sequences, {} tokens\n", s.out, sequences, tokens);
}

}  // namespace distill
