#include "batches.h"
#include "progress.h"
#include "run_folder.h"

#include <cmath>
#include <csignal>
#include <cstring>

namespace distill {
namespace {

using namespace fusel;
namespace fs = std::filesystem;

volatile std::sig_atomic_t interrupted = 0;

/// A second signal ends the program at once.
void finish_this_step(int signal) {
  interrupted = 1;
  std::signal(signal, SIG_DFL);
}

/// A model of the Llama family, with the vocabulary of whatever teaches it.
std::string new_config(const Settings& s, const nn::Decoder* teacher) {
  const Int vocab = teacher != nullptr ? teacher->vocab_size()
                    : !s.cache.empty() ? data::TeacherCache(s.cache).info().vocab_size
                                       : s.objective.vocab_size.value_or(0);
  if (vocab == 0) refuse("a new student with no teacher needs --vocab-size");
  const Int width = s.width > 0 ? s.width : 512,
            heads = s.heads > 0 ? s.heads : std::max<Int>(1, width / 64);
  if (width % (2 * heads) != 0)
    refuse("--width {} must be a multiple of twice --heads {}", width, heads);
  return Json{{"model_type", "llama"},
              {"vocab_size", vocab},
              {"num_hidden_layers", s.layers > 0 ? s.layers : 6},
              {"hidden_size", width},
              {"intermediate_size", (width * 8 / 3 + 63) / 64 * 64},
              {"num_attention_heads", heads},
              {"max_position_embeddings", std::max<Int>(s.seq_len, 2048)},
              {"tie_word_embeddings", true},
              {"bos_token_id", nullptr},
              {"eos_token_id", nullptr}}
      .dump();
}

std::unique_ptr<nn::Decoder> make_student(const Settings& s, const nn::Decoder* teacher) {
  manual_seed(s.seed);
  if (s.student.empty())
    return std::make_unique<nn::Decoder>(new_config(s, teacher), s.dtype, s.device);
  if (fs::is_directory(s.student)) return nn::Decoder::load(s.student, s.dtype, s.device);
  std::ifstream file(s.student);
  if (!file) refuse("{}: {}", s.student, std::strerror(errno));
  std::string config(1 << 22, '\0');
  config.resize(file.read(config.data(), std::ssize(config)).gcount());
  try {
    return std::make_unique<nn::Decoder>(config, s.dtype, s.device);
  } catch (const Error& error) {
    refuse("{}: {}", s.student, error.what());
  }
}

Json recipe_of(const Settings& s, const nn::Decoder& student) {
  const LossOptions& o = s.objective;
  return {{"student config", student.config_json()},
          {"--teacher", s.teacher.empty() ? "" : fingerprint(s.teacher)},
          {"--tokens or --cache", fingerprint(s.cache.empty() ? s.tokens : s.cache)},
          {"--dtype", to_string(s.dtype)},
          {"--seed", s.seed},
          {"--steps", s.steps},
          {"--batch", s.batch},
          {"--accumulate", s.accumulate},
          {"--seq-len", s.seq_len},
          {"--lr", s.lr},
          {"--warmup", s.warmup},
          {"--weight-decay", s.weight_decay},
          {"--clip", s.clip},
          {"--divergence", to_string(o.divergence)},
          {"--beta", o.beta},
          {"--temperature", o.temperature},
          {"--soft-weight", o.soft_weight},
          {"--hard-weight", o.hard_weight},
          {"--tail", to_string(s.tail)},
          {"--label-smoothing", o.label_smoothing},
          {"--z-loss", o.z_loss},
          {"--vocab-size", o.vocab_size.value_or(0)}};
}

Loss loss_of(const Batch& batch, const nn::Decoder& student, const nn::Decoder* teacher,
             LossOptions options) {
  const Head head = student.head(batch.tokens);
  if (!batch.teacher && teacher == nullptr) return cross_entropy(head, batch.labels, options);
  options.labels = batch.labels;
  if (batch.teacher) return fusel::distill(head, *batch.teacher, options);
  const Head theirs = [&] {
    const NoGrad no_grad;
    return teacher->head(batch.tokens);
  }();
  return fusel::distill(head, theirs, options);
}

}  // namespace

bool train(Settings s) {
  const LossOptions &o = s.objective, usual;
  if (s.teacher.empty() && s.cache.empty() &&
      std::tie(o.divergence, o.beta, o.temperature, o.soft_weight, o.hard_weight) !=
          std::tie(usual.divergence, usual.beta, usual.temperature, usual.soft_weight,
                   usual.hard_weight)) {
    refuse(
        "--divergence, --beta, --temperature, --soft-weight and --hard-weight need --teacher or "
        "--cache");
  }
  if (s.warmup < 0) s.warmup = s.steps / 20;
  const auto teacher =
      s.teacher.empty() ? nullptr : nn::Decoder::load(s.teacher, s.dtype, s.device);
  const auto student = make_student(s, teacher.get());
  const Int vocab = s.objective.vocab_size.value_or(student->vocab_size());
  if (s.seq_len > student->max_positions())
    refuse("--seq-len is {}, but the student has {} positions", s.seq_len,
           student->max_positions());
  Batches batches(s, vocab);
  const auto held_out =
      s.eval_tokens.empty() ? nullptr : std::make_unique<data::TokenFile>(s.eval_tokens);
  if (held_out) held_out->require_below(vocab);
  if (held_out && held_out->size() < 2) refuse("{}: at least 2 tokens are needed", s.eval_tokens);
  {
    // A mistake in the objective should show before anything is written.
    const NoGrad no_grad;
    loss_of(batches[0], *student, teacher.get(), s.objective);
  }

  const std::vector<Tensor> parameters = student->parameters();
  nn::AdamW optimizer(parameters, {.lr = s.lr, .beta2 = 0.95, .weight_decay = s.weight_decay});
  const nn::WarmupCosine schedule{s.lr, s.warmup, s.steps, s.lr / 10};
  RunFolder folder(s, recipe_of(s, *student));
  Int step = folder.start(*student, optimizer);
  if (step > 0) say("resuming after step {}\n", step);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, finish_this_step);

  const auto checkpoint = [&] {
    for (const Tensor& p : parameters) {
      if (std::isfinite(max(abs(p.detach())).item<double>())) continue;
      refuse("step {}: a weight is not finite; the last checkpoint stands", step);
    }
    folder.save(step, *student, optimizer);
  };

  Progress progress(step, s.steps);
  while (step < s.steps && interrupted == 0) {
    const double began = progress.seconds();
    reset_peak_memory(s.device);
    std::vector<Batch> parts;
    double counted = 0;
    for (Int i = 0; i < s.accumulate; ++i)
      counted += static_cast<double>(parts.emplace_back(batches[step * s.accumulate + i]).counted);
    LossOptions options = s.objective;
    options.divisor = std::max(counted, 1.0);
    Tensor terms = zeros({3}, DType::f32, s.device);
    for (const Batch& batch : parts) {
      const Loss loss = loss_of(batch, *student, teacher.get(), options);
      loss.value.backward();
      terms.add_(stack({loss.value.detach(), loss.hard, loss.soft}));
    }
    const auto norm = nn::clip_grad_norm_(parameters, s.clip).item<double>();
    const std::vector<double> losses = terms.to_vector<double>();
    if (!std::isfinite(losses[0] + norm)) {
      refuse("step {}: the loss is {} and the gradient's norm {}; the last checkpoint stands",
             step + 1, losses[0], norm);
    }
    optimizer.set_lr(schedule(step++));
    optimizer.step();
    optimizer.zero_grad();
    synchronize(s.device);

    const double rate = counted / (progress.seconds() - began);
    const std::size_t peak = memory_stats(s.device).peak_allocated_bytes;
    Json record{{"step", step},
                {"loss", losses[0]},
                {"hard", losses[1]},
                {"soft", losses[2]},
                {"lr", optimizer.lr()},
                {"grad_norm", norm},
                {"tokens", static_cast<Int>(counted)},
                {"tokens_per_second", rate},
                {"peak_bytes", peak}};
    progress.show(step, fmt::format("step {}/{}, loss {:.4f}, {:.0f} tokens a second, {} MiB", step,
                                    s.steps, losses[0], rate, peak >> 20));
    if (held_out && (step % s.eval_every == 0 || step == s.steps)) {
      progress.end_line();
      const double nll = score(*student, nullptr, *held_out, s.eval_max_tokens, s).nll;
      record.update({{"eval_nll", nll}, {"eval_perplexity", std::exp(nll)}});
      say("step {}: held-out perplexity {:.2f}\n", step, std::exp(nll));
    }
    folder.log(record);
    if (step % s.save_every == 0 && step < s.steps) checkpoint();
  }
  checkpoint();
  progress.end_line();
  if (step < s.steps) {
    say("stopped after step {}; add --resume to go on\n", step);
    return false;
  }
  folder.finish(*student, s);
  fmt::print("{}: the student after {} steps\n", s.out, step);
  return true;
}

}  // namespace distill
