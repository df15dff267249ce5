#include <fusel/io/detail/archive.h>

#include "output_folder.h"
#include "progress.h"

namespace distill {
namespace {

void advise(const data::ImportSummary& found, const Settings& s) {
  if (s.objective.temperature != 1 && found.prompt_rows > 0) {
    say("warning: vLLM and SGLang score a prompt at temperature 1, whatever the request says; "
        "--temperature {} only labels these rows, and does not change them\n",
        s.objective.temperature);
  }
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

void import_cache(const Settings& s) {
  const Int vocab_size = s.objective.vocab_size.value_or(0);
  const Tokenizer tokenizer = Tokenizer::named(s, vocab_size);
  refuse_model_in(s.out);
  // The input may change between two tries, as when a bad line is mended. So the cache is named
  // after its first sequence alone, and those that it has already are compared with the file's.
  const std::optional<data::CacheInfo> begun = data::cache_info(s.out);
  // An earlier release read some lines otherwise, but named the cache after the whole file.
  const bool older = begun && begun->source.starts_with("import of "),
             same_file = older && begun->source == "import of " + sampled_hash(s.input);
  std::optional<data::CacheWriter> writer;
  const auto refuse_other_source = [&] {
    fail("{} holds a cache of another source; choose another folder", s.out);
  };

  Int stored = 0, sequences = 0, tokens = 0, read_otherwise = 0;
  Progress progress(0, 0);
  const auto store = [&](const data::CachedSequence& sequence) {
    if (!writer) {
      const std::string first = hash_of(
          {{"tokens", sequence.tokens}, {"ids", sequence.ids}, {"logprobs", sequence.logprobs}});
      const std::string source = older ? begun->source : "import that starts with xxh3:" + first;
      writer.emplace(s.out, data::CacheInfo{vocab_size, s.objective.temperature, source},
                     s.shard_rows, tokenizer.files);
      stored = writer->size();
    }
    const bool differs = sequences < stored && !writer->holds(sequences, sequence);
    if (sequences < stored ? differs && !same_file : writer->finished()) refuse_other_source();
    read_otherwise += differs ? 1 : 0;
    if (sequences++ >= stored) writer->add(sequence);
    tokens += sequence.tokens.numel();
    if (progress.seconds() > 1) progress.show(sequences, fmt::format("{} sequences", sequences));
  };
  const data::ImportSummary found =
      data::read_logprob_lines(s.input, store, {.keep_generated = s.keep_generated});
  if (sequences < stored) refuse_other_source();
  if (!writer || found.prompt_rows + found.generated_rows == 0)
    fail("{}: no line has a log-probability to learn from", s.input);
  if (writer->finished() && tokenizer.exists())
    say("{} was finished already, and takes no other tokenizer; train takes --tokenizer too\n",
        s.out);
  writer->finish();
  progress.end_line();
  if (read_otherwise > 0) {
    say("warning: {} sequences stay as an earlier release read them; choose another --out to read "
        "them anew\n",
        read_otherwise);
  }
  advise(found, s);
  fmt::print("{}: {} sequences, {} tokens\n", s.out, sequences, tokens);
}

}  // namespace distill
