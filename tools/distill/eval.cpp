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
  Int number = 0;
  const auto in_turn = [&](const std::function<void()>& work) {
    if (number % s.ranks.size() == s.ranks.rank())
      s.ranks.attempt([&] { with_memory_advice(work); });
    // Ranks that never met would drift apart, until the first to finish waited past the timeout.
    if (++number % (Int{8} * s.ranks.size()) == 0) s.ranks.sum();
  };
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
  const auto add_documents = [&] {
    const data::Batches batches(tokens, batching);
    for (Int row = 0; row < batches.rows(); row += s.batch) {
      const Int done = total * std::min(row + s.batch, batches.rows()) / batches.rows();
      in_turn([&] { add(batches.in_order(row), done); });
    }
  };
  auto add_windows = [&, done = Int{0}](const Tensor& windows) mutable {
    const Int time = windows.size(1) - 1;
    done += windows.numel();
    if (time == 0) return;
    in_turn([&] {
      add({.tokens = narrow(windows, 1, 0, time),
           .labels = narrow(windows, 1, 1, time),
           .counted = windows.size(0) * time},
          done);
    });
  };
  tokens.documents() > 0 ? add_documents()
                         : data::for_each_batch(tokens, 0, total, batching, add_windows);
  const std::vector<double> all =
      s.ranks.sum({sums.nll, sums.kl, sums.agreement, static_cast<double>(sums.tokens)});
  if (all[3] == 0)
    s.ranks.on_first([] { fail("there is nothing to score: at least 2 tokens are needed"); });
  return {all[0] / all[3], all[1] / all[3], all[2] / all[3], static_cast<Int>(all[3])};
}

namespace {

/// All that `eval` checks and loads before it scores.
struct Evaluation {
  explicit Evaluation(const Settings& s)
      : tokens(s.tokens, s.token_bits),
        most_tokens(std::min(tokens.size(), s.max_tokens.value_or(INT64_MAX))) {
    if (!s.json.empty() && s.ranks.is_first())
      file = flags::ResultFile(s.json, {"nll", "perplexity", "tokens"});
    std::vector specs{read_config(s.student)};
    if (!s.teacher.empty()) specs.push_back(read_config(s.teacher));
    // The last token of a stream's window is only a label.
    const Int time = std::min(s.seq_len, most_tokens) - (tokens.documents() > 0 ? 0 : 1);
    require_positions(specs[0], "model", time, s);
    require_positions(specs.back(), "teacher", time, s);
    require_room_to_run(specs, most_tokens, s);
    const Tokenizer own = Tokenizer::read(s.student), theirs = Tokenizer::read(s.teacher);
    require_same_ids(theirs, own, s);
    require_same_ids(tokens, own.exists() ? own : theirs, s);
    tokens.require_below(specs[0].vocab_size);
    if (tokens.documents() > 0)
      packed.emplace(tokens, s.batching(specs[0].vocab_size, most_tokens));
    model = nn::Decoder::load(s.student, s.dtype, s.device);
    if (!s.teacher.empty()) teacher = nn::Decoder::load(s.teacher, s.dtype, s.device);
  }

  data::TokenFile tokens;
  Int most_tokens;
  std::optional<flags::ResultFile> file;
  std::optional<data::Batches> packed;
  std::unique_ptr<nn::Decoder> model, teacher;
};

}  // namespace

void evaluate(const Settings& s) {
  std::unique_ptr<Evaluation> e;
  s.ranks.on_all([&] { e = std::make_unique<Evaluation>(s); });
  s.ranks.require_same_files([&] {
    return model_hash(s.student) + (e->teacher ? model_hash(s.teacher) : "") + e->tokens.checksum();
  });
  announce_device(s);
  if (e->packed) announce_packing(s.tokens, *e->packed);

  const Scores scores = score(*e->model, e->teacher.get(), e->tokens, e->most_tokens, s);
  s.ranks.on_first([&] {
    if (!std::isfinite(std::exp(scores.nll) + scores.kl))
      fail("{}: the nll is {}, and the KL {}", s.student, scores.nll, scores.kl);
    nlohmann::ordered_json result{
        {"nll", scores.nll}, {"perplexity", std::exp(scores.nll)}, {"tokens", scores.tokens}};
    if (e->teacher) result.update({{"kl", scores.kl}, {"top1_agreement", scores.agreement}});
    fmt::print("{}\n", result.dump());
    if (e->file) e->file->write(result.dump() + '\n');
  });
}

}  // namespace distill
