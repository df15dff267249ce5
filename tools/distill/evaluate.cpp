#include "progress.h"
#include "result_file.h"
#include "tokenizer.h"

#include <cmath>

namespace distill {

Scores score(const nn::Decoder& model, const nn::Decoder* teacher, const data::TokenFile& tokens,
             Int most_tokens, const Settings& s) {
  const NoGrad no_grad;
  const Int total = std::min(tokens.size(), most_tokens);
  const LossOptions options{.vocab_size = s.objective.vocab_size, .reduction = Reduction::sum};
  const data::BatchOptions batching =
      s.batching(options.vocab_size.value_or(model.vocab_size()), total);
  Scores sums;
  Progress progress(0, total);
  const auto add = [&](const data::Batch& batch, Int done) {
    const Head own = model.head(batch.tokens, batch.documents);
    sums.nll += cross_entropy(own, batch.labels, options).value.item<double>();
    sums.tokens += batch.counted;
    if (teacher != nullptr) {
      LossOptions against = options;
      against.labels = batch.labels;
      against.metrics = true;
      const Loss loss = fusel::distill(own, teacher->head(batch.tokens, batch.documents), against);
      sums.kl += loss.value.item<double>();
      sums.agreement += loss.agreement.item<double>();
    }
    if (progress.seconds() > 2)
      progress.show(done, fmt::format("evaluating: {}%", 100 * done / total));
  };
  if (tokens.documents() > 0) {
    const data::Batches batches(tokens, batching);
    for (Int row = 0; row < batches.rows(); row += s.batch)
      add(batches.in_order(row), total * std::min(row + s.batch, batches.rows()) / batches.rows());
  } else {
    data::for_each_batch(tokens, 0, total, batching,
                         [&, done = Int{0}](const Tensor& windows) mutable {
                           const Int time = windows.size(1) - 1;
                           done += windows.numel();
                           if (time == 0) return;
                           add({.tokens = narrow(windows, 1, 0, time),
                                .labels = narrow(windows, 1, 1, time),
                                .counted = windows.size(0) * time},
                               done);
                         });
  }
  if (sums.tokens == 0) fail("there is nothing to score: at least 2 tokens are needed");
  for (double* sum : {&sums.nll, &sums.kl, &sums.agreement})
    *sum /= static_cast<double>(sums.tokens);
  return sums;
}

void evaluate(const Settings& s) {
  const data::TokenFile tokens(s.tokens, s.token_bits);
  std::optional<flags::ResultFile> file;
  if (!s.json.empty()) file = flags::ResultFile(s.json, {"nll", "perplexity", "tokens"});
  const Int most_tokens = std::min(tokens.size(), s.max_tokens.value_or(INT64_MAX));
  std::vector specs{read_config(s.student)};
  if (!s.teacher.empty()) specs.push_back(read_config(s.teacher));
  require_room_to_run(specs, most_tokens, s);
  const Tokenizer own = Tokenizer::read(s.student), theirs = Tokenizer::read(s.teacher);
  require_same_ids(theirs, own, s);
  require_same_ids(tokens, own.exists() ? own : theirs, s);
  tokens.require_below(specs[0].vocab_size);
  std::optional<data::Batches> packed;
  if (tokens.documents() > 0) packed.emplace(tokens, s.batching(specs[0].vocab_size, most_tokens));
  const auto model = nn::Decoder::load(s.student, s.dtype, s.device);
  const auto teacher =
      s.teacher.empty() ? nullptr : nn::Decoder::load(s.teacher, s.dtype, s.device);
  announce_device(s);
  if (packed) announce_packing(s.tokens, *packed);

  Scores scores;
  with_memory_advice([&] { scores = score(*model, teacher.get(), tokens, most_tokens, s); });
  if (!std::isfinite(std::exp(scores.nll) + scores.kl))
    fail("{}: the nll is {}, and the KL {}", s.student, scores.nll, scores.kl);
  nlohmann::ordered_json result{
      {"nll", scores.nll}, {"perplexity", std::exp(scores.nll)}, {"tokens", scores.tokens}};
  if (teacher) result.update({{"kl", scores.kl}, {"top1_agreement", scores.agreement}});
  fmt::print("{}\n", result.dump());
  if (file) file->write(result.dump() + '\n');
}

}  // namespace distill
