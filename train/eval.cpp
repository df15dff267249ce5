#include <fusel/train/detail/progress.h>
#include <fusel/train/detail/tokenizers.h>

namespace fusel::training {

Scores score_model(const InferenceOptions& o, const std::string& teacher_folder) {
  std::optional<data::TokenFile> tokens;
  std::vector<nn::ModelSpec> specs;
  data::BatchOptions batching;
  o.ranks.on_all([&] {
    tokens.emplace(o.tokens, o.token_bits);
    specs.push_back(read_config(o.model));
    if (!teacher_folder.empty()) specs.push_back(read_config(teacher_folder));
    batching = plan_inference(specs, *tokens, o);
    batching.disjoint = true;
    const Tokenizer of_model = Tokenizer::read(o.model),
                    of_teacher = Tokenizer::read(teacher_folder);
    if (!o.allow_tokenizer_mismatch) {
      require_same_ids(of_teacher, of_model);
      require_same_ids(*tokens, of_model.exists() ? of_model : of_teacher);
    }
    batching.vocab_size = shared_vocabulary({specs[0].vocab_size, of_model},
                                            {specs.back().vocab_size, of_teacher}, o.vocab_size);
  });
  batching.batch_size = o.ranks.from_first([&] { return batching.batch_size; });

  std::unique_ptr<data::Batches> batches;
  std::unique_ptr<nn::Decoder> model, teacher;
  o.ranks.on_all([&] {
    batches = std::make_unique<data::Batches>(tokens.value(), batching);
    require_positions(specs[0], "model", batches->max_time(), batching.seq_len);
    require_positions(specs.back(), "teacher", batches->max_time(), batching.seq_len);
    model = nn::Decoder::load(o.model, o.dtype, o.device);
    if (!teacher_folder.empty()) teacher = nn::Decoder::load(teacher_folder, o.dtype, o.device);
  });
  o.ranks.require_same_files(
      [&] { return model_hash(o.model) + model_hash(teacher_folder) + tokens.value().checksum(); });
  if (o.on_start && o.ranks.is_first()) o.on_start();
  say("{}", describe_packing(*batches));

  const Distillation scorer(*model, teacher.get(), {.objective{.vocab_size = batching.vocab_size}});
  Scores scores = evaluate(
      [&](const data::Batch& batch, double divisor) { return scorer.scores(batch, divisor); },
      *batches, o.ranks);
  auto& terms = scores.terms;
  terms.erase("loss");
  terms["perplexity"] = std::exp(terms["nll"]);
  o.ranks.on_first([&] {
    if (const double kl = teacher ? terms["kl"] : 0; !std::isfinite(terms["perplexity"] + kl))
      fail("{}: the nll is {}, and the KL {}", o.model, terms["nll"], kl);
  });
  return scores;
}

}  // namespace fusel::training
