#include <fusel/train/detail/tokenizers.h>

namespace fusel::training {
namespace {

struct Evaluation {
  /// A rank without a turn runs a batch that does not count, to learn the terms' names.
  void add(const std::function<data::Batch()>& read, bool counts = true) {
    ranks.attempt([&] {
      const NoGrad no_grad;
      const data::Batch batch = read();
      with_memory_advice([&] { sums.add(loss(batch, 1)); });
      if (counts) tokens += batch.counted;
    });
  }

  Scores scores() const {
    std::vector<double> means;
    ranks.attempt([&] { means = sums.values.to_vector<double>(); });
    const double all_tokens = ranks.sum({static_cast<double>(tokens)})[0];
    for (double& mean : means) mean = tokens > 0 ? mean / all_tokens : 0;
    return {sums.named(ranks.sum(means)), static_cast<Int>(all_tokens)};
  }

  const LossFn& loss;
  const dist::Ranks& ranks;
  TermSums sums{};
  Int tokens = 0;
};

}  // namespace

Scores evaluate(const LossFn& loss, const data::Batches& batches, const dist::Ranks& ranks) {
  Evaluation evaluation{loss, ranks};
  const Int rows = batches.rows(), size = ranks.from_first([&] { return batches.batch_size(); });
  if (ranks.rank() * size >= rows) evaluation.add([&] { return batches.in_order(0, 1); }, false);
  Progress progress(0, rows);
  for (Int row = 0, number = 0; row < rows; row += size) {
    if (number % ranks.size() == ranks.rank())
      evaluation.add([&] { return batches.in_order(row, size); });
    if (const Int done = std::min(row + size, rows); progress.seconds() > 2)
      progress.show(done, fmt::format("evaluating: {}%", 100 * done / rows));
    // Ranks that never met would drift apart, until the first to finish waited past the timeout.
    if (++number % (Int{8} * ranks.size()) == 0) ranks.sum();
  }
  return evaluation.scores();
}

Scores evaluate(const LossFn& loss, std::span<const data::Batch> batches,
                const dist::Ranks& ranks) {
  Evaluation evaluation{loss, ranks};
  for (const data::Batch& batch : batches) evaluation.add([&] { return batch; });
  return evaluation.scores();
}

Scores score_model(const InferenceOptions& o, const std::string& teacher_folder) {
  std::unique_ptr<data::Batches> batches;
  std::unique_ptr<nn::Decoder> model, teacher;
  Int shared_ids = 0;
  o.ranks.on_all([&] {
    const data::TokenFile tokens(o.tokens, o.token_bits);
    if (o.fp8_teacher && teacher_folder.empty()) fail("--teacher-dtype needs --teacher");
    std::vector specs{read_config(o.model)};
    if (!teacher_folder.empty()) specs.push_back(read_config(teacher_folder, o.fp8_teacher));
    data::BatchOptions batching = plan_inference(specs, tokens, o);
    batching.disjoint = true;
    const Tokenizer of_model = Tokenizer::read(o.model),
                    of_teacher = Tokenizer::read(teacher_folder);
    if (!o.allow_tokenizer_mismatch) {
      require_same_ids(of_teacher, of_model);
      require_same_ids(tokens, of_model.exists() ? of_model : of_teacher);
    }
    batching.vocab_size = shared_ids = shared_vocabulary(
        {specs[0].vocab_size, of_model}, {specs.back().vocab_size, of_teacher}, o.vocab_size);

    batches = std::make_unique<data::Batches>(tokens, batching);
    require_positions(specs[0], "model", batches->max_time(), batching.seq_len);
    require_positions(specs.back(), "teacher", batches->max_time(), batching.seq_len);
    model = nn::Decoder::load(o.model, o.dtype, o.device);
    if (!teacher_folder.empty())
      teacher = load_teacher({teacher_folder, {}, o.dtype, o.device, o.fp8_teacher});
  });
  o.ranks.require_same([&] {
    return model_hash(o.model) + model_hash(teacher_folder) + checksum_of(batches->source());
  });
  if (o.on_start && o.ranks.is_first()) o.on_start();
  say("{}", describe_packing(*batches));

  const Distillation scorer(*model, teacher.get(), {.objective{.vocab_size = shared_ids}});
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
