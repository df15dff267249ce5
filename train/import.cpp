#include <fusel/train/detail/model_folder.h>

namespace fusel::training {
namespace {

/// Rows cannot be brought to another temperature, since their tail is not known.
void require_temperature(const data::CachedSequence& sequence, double wanted) {
  if (sequence.ids.numel() == 0 || sequence.temperature == wanted) return;
  if (!sequence.temperature) {
    fail(
        "the line does not tell the temperature of its generated tokens; pass "
        "--generated-temperature, with the temperature of the request to SGLang, or axolotl's "
        "kd_temperature");
  }
  fail(
      "these log-probabilities are at temperature {0}, but --temperature is {1}; pass "
      "--temperature {0}",
      *sequence.temperature, wanted);
}

void advise(const data::ImportSummary& found) {
  if (found.left_out_rows > 0) {
    say("{} generated tokens after scored prompts were left out; --keep-generated teaches them "
        "too\n",
        found.left_out_rows);
  }
  if (found.renormalized_rows > 0) {
    say("axolotl has renormalised these rows, so they have no tail: train with --tail "
        "renormalize_teacher, or with --tail renormalize_both for axolotl's kd_normalize_topk\n");
  }
}

}  // namespace

Written import_cache(const ImportCacheOptions& from, const CacheOptions& to) {
  const Tokenizer tokenizer =
      named_tokenizer(from.tokenizer, from.vocab_size, from.allow_tokenizer_mismatch);
  refuse_model_in(to.out);
  // The input may change between two tries, as when a bad line is mended. So the cache is named
  // after its first sequence alone, and those that it has already are compared with the file's.
  std::optional<data::CacheWriter> writer;
  const auto refuse_other_source = [&] {
    fail("{} holds a cache of another source; choose another folder", to.out);
  };

  Int stored = 0, sequences = 0, tokens = 0;
  Progress progress(0, 0);
  const auto store = [&](const data::CachedSequence& sequence) {
    require_temperature(sequence, to.temperature);
    if (!writer) {
      const std::string first = hash_of(
          {{"tokens", sequence.tokens}, {"ids", sequence.ids}, {"logprobs", sequence.logprobs}});
      const std::string source = "import that starts with xxh3:" + first;
      const std::optional<data::CacheInfo> begun = data::cache_info(to.out);
      writer.emplace(
          to.out,
          data::CacheInfo{from.vocab_size, to.temperature, source, !begun || begun->documents},
          to.shard_rows, tokenizer.files);
      stored = writer->size();
    }
    if (sequences < stored ? !writer->holds(sequences, sequence) : writer->finished())
      refuse_other_source();
    if (sequences++ >= stored) writer->add(sequence);
    tokens += sequence.tokens.numel();
    if (progress.seconds() > 1) progress.show(sequences, fmt::format("{} sequences", sequences));
  };
  const data::ImportSummary found = data::read_logprob_lines(from.input, store, from.lines);
  if (sequences < stored) refuse_other_source();
  if (!writer || found.prompt_rows + found.generated_rows == 0)
    fail("{}: no line has a log-probability to learn from", from.input);
  if (writer->finished() && tokenizer.exists())
    say("{} was finished already, and takes no other tokenizer; train takes --tokenizer too\n",
        to.out);
  writer->finish();
  progress.end_line();
  advise(found);
  return {sequences, tokens};
}

}  // namespace fusel::training
