#include "batches.h"
#include "progress.h"

#include <cmath>
#include <cstring>
#include <fstream>

namespace distill {

using namespace fusel;

Scores score(const nn::Decoder& model, const nn::Decoder* teacher, const data::TokenFile& tokens,
             Int most_tokens, const Settings& s) {
  const NoGrad no_grad;
  const Int total = std::min(tokens.size(), most_tokens);
  const LossOptions options{.vocab_size = s.objective.vocab_size, .reduction = Reduction::sum};
  Scores sums;
  Int done = 0;
  Progress progress(0, total);
  each_batch(tokens, 0, total, options.vocab_size.value_or(model.vocab_size()), s,
             [&](const Tensor& batch) {
               const Int rows = batch.size(1) - 1;
               const Tensor context = narrow(batch, 1, 0, rows), next = narrow(batch, 1, 1, rows);
               done += batch.numel();
               if (rows == 0) return;
               const Head own = model.head(context);
               sums.nll += cross_entropy(own, next, options).value.item<double>();
               sums.tokens += next.numel();
               if (teacher != nullptr) {
                 const Head theirs = teacher->head(context);
                 LossOptions against = options;
                 against.labels =
                     squeeze(top_k(theirs, 1, {.vocab_size = options.vocab_size}).ids, -1);
                 against.metrics = true;
                 const Loss loss = fusel::distill(own, theirs, against);
                 sums.kl += loss.value.item<double>();
                 sums.agreement += loss.correct.item<double>();
               }
               if (progress.seconds() > 2)
                 progress.show(done, fmt::format("evaluating: {}/{} tokens", done, total));
             });
  if (sums.tokens == 0) refuse("there is nothing to score: at least 2 tokens are needed");
  for (double* sum : {&sums.nll, &sums.kl, &sums.agreement})
    *sum /= static_cast<double>(sums.tokens);
  return sums;
}

void evaluate(const Settings& s) {
  const data::TokenFile tokens(s.tokens);
  std::error_code absent;
  if (std::filesystem::equivalent(s.json, s.tokens, absent))
    refuse("{}: --json would overwrite the tokens", s.json);
  const auto model = nn::Decoder::load(s.student, s.dtype, s.device);
  const auto teacher =
      s.teacher.empty() ? nullptr : nn::Decoder::load(s.teacher, s.dtype, s.device);
  tokens.require_below(model->vocab_size());
  const Scores scores = score(*model, teacher.get(), tokens, s.max_tokens.value_or(INT64_MAX), s);
  if (!std::isfinite(std::exp(scores.nll) + scores.kl))
    refuse("{}: the nll is {}, and the KL {}", s.student, scores.nll, scores.kl);

  const std::string line = fmt::format(
      "{{\"nll\": {}, \"perplexity\": {}, \"tokens\": {}{}}}\n", scores.nll, std::exp(scores.nll),
      scores.tokens,
      teacher ? fmt::format(R"(, "kl": {}, "top1_agreement": {})", scores.kl, scores.agreement)
              : "");
  fmt::print("{}", line);
  if (s.json.empty()) return;
  std::ofstream file(s.json);
  if (!(file << line << std::flush)) refuse("{}: {}", s.json, std::strerror(errno));
}

}  // namespace distill
