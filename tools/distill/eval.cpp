#include "evaluation.h"
#include "result_file.h"
#include "tokenizer.h"

#include <cmath>

namespace distill {
namespace {

/// All that `eval` checks and loads before it scores.
struct Scoring {
  explicit Scoring(Settings& s) : tokens(s.tokens, s.token_bits) {
    if (!s.json.empty() && s.ranks.is_first())
      file = flags::ResultFile(s.json, {"nll", "perplexity", "tokens"}, s.overwrite);
    std::vector specs{read_config(s.student)};
    if (!s.teacher.empty()) specs.push_back(read_config(s.teacher));
    plan_inference(specs, tokens, s);
    const Tokenizer own = Tokenizer::read(s.student), teachers = Tokenizer::read(s.teacher);
    require_same_ids(teachers, own, s);
    require_same_ids(tokens, own.exists() ? own : teachers, s);
    const Int ids =
        shared_vocabulary({specs[0].vocab_size, own}, {specs.back().vocab_size, teachers}, s);
    s.objective.vocab_size = ids;

    data::BatchOptions batching = s.batching(ids, s.max_tokens.value_or(INT64_MAX));
    batching.disjoint = true;
    batches = std::make_unique<data::Batches>(tokens, batching);
    require_positions(specs[0], "model", batches->max_time(), s);
    require_positions(specs.back(), "teacher", batches->max_time(), s);
    model = nn::Decoder::load(s.student, s.dtype, s.device);
    if (!s.teacher.empty()) teacher = nn::Decoder::load(s.teacher, s.dtype, s.device);
  }

  data::TokenFile tokens;
  std::optional<flags::ResultFile> file;
  std::unique_ptr<data::Batches> batches;
  std::unique_ptr<nn::Decoder> model, teacher;
};

}  // namespace

void evaluate(Settings& s) {
  std::unique_ptr<Scoring> e;
  s.ranks.on_all([&] { e = std::make_unique<Scoring>(s); });
  s.ranks.require_same_files([&] {
    return model_hash(s.student) + (e->teacher ? model_hash(s.teacher) : "") + e->tokens.checksum();
  });
  announce_device(s);
  announce_packing(*e->batches);

  const Evaluator evaluator{s, s.ranks.from_first([&] { return s.batch; }), e->teacher.get()};
  const Scores scores = evaluator(*e->model, *e->batches);
  s.ranks.on_first([&] {
    if (!std::isfinite(std::exp(scores.nll) + scores.kl.value_or(0)))
      fail("{}: the nll is {}, and the KL {}", s.student, scores.nll, scores.kl.value_or(0));
    nlohmann::ordered_json result{
        {"nll", scores.nll}, {"perplexity", std::exp(scores.nll)}, {"tokens", scores.tokens}};
    if (scores.kl && scores.agreement)
      result.update({{"kl", *scores.kl}, {"top1_agreement", *scores.agreement}});
    fmt::print("{}\n", result.dump());
    if (e->file) e->file->write(result.dump() + '\n');
  });
}

}  // namespace distill
