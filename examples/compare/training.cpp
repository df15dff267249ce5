#include "training.h"

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <numeric>
#include <random>

namespace compare {
namespace {

using namespace fusel;

/// Predicts a word from the few before it.
class Model : public nn::Module {
 public:
  Model(std::int64_t vocab, std::int64_t width, const Settings& settings)
      : embed_(vocab, width),
        mix_(settings.context * width, width),
        norm_(width),
        output_(width, vocab, false) {
    register_module("embed", embed_);
    register_module("mix", mix_);
    register_module("norm", norm_);
    register_module("output", output_);
    // Small embeddings, so that a rare word's random start does not drown what it has learnt.
    embed_.weight.detach().mul_(0.05);
    to(settings.dtype);
    to(settings.device);
  }

  Head head(const Tensor& contexts) const {
    return output_.head(norm_(gelu(mix_(flatten(embed_(contexts), 1)))));
  }

 private:
  nn::Embedding embed_;
  nn::Linear mix_;
  nn::LayerNorm norm_;
  nn::Linear output_;
};

struct Batch {
  Tensor contexts, next;
};

Batch batch_at(const std::vector<std::int64_t>& words, const std::vector<std::int64_t>& starts,
               const Settings& settings) {
  std::vector<std::int64_t> windows;
  for (const std::int64_t start : starts) {
    windows.insert(windows.end(), words.begin() + start,
                   words.begin() + start + settings.context + 1);
  }
  const Tensor all =
      from_vector(windows, {std::ssize(starts), settings.context + 1}).to(settings.device);
  return {narrow(all, 1, 0, settings.context), select(all, 1, -1)};
}

double perplexity(const Model& model, const std::vector<std::int64_t>& words,
                  const Settings& settings) {
  const NoGrad no_grad;
  const std::int64_t count = std::ssize(words) - settings.context;
  double total = 0;
  for (std::int64_t first = 0; first < count; first += settings.batch) {
    std::vector<std::int64_t> starts(std::min(settings.batch, count - first));
    std::iota(starts.begin(), starts.end(), first);
    const Batch batch = batch_at(words, starts, settings);
    total += cross_entropy(model.head(batch.contexts), batch.next, {.reduction = Reduction::sum})
                 .value.item<double>();
  }
  return std::exp(total / static_cast<double>(count));
}

void show_progress(const Run& run, std::int64_t steps) {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  const std::int64_t done = std::ssize(run.losses);
  if (done != steps && (!terminal || done % 10 != 0)) return;
  fmt::print(stderr, "{}{:<13} step {:>5}/{}  loss {:.4f} {}", terminal ? "\r" : "", run.name, done,
             steps, run.losses.back(), done == steps ? "\n" : "");
}

using Objective = std::function<Loss(const Head& student, const Batch& batch)>;

Run train(const std::string& name, Model& model, std::int64_t steps, const Objective& objective,
          const Corpus& corpus, const Settings& settings) {
  using Clock = std::chrono::steady_clock;
  const std::vector<Tensor> parameters = model.parameters();
  nn::AdamW optimizer(parameters, {.lr = settings.lr, .weight_decay = 0.1});
  std::mt19937_64 random(settings.seed);
  std::vector<std::int64_t> starts(settings.batch);
  std::vector<double> times;
  Run run{name};
  std::int64_t allocations_when_warm = 0;
  empty_cache(settings.device);
  reset_peak_memory(settings.device);

  for (std::int64_t step = 0; step < steps; ++step) {
    for (std::int64_t& start : starts) {
      start = static_cast<std::int64_t>(random() % (corpus.train.size() - settings.context));
    }
    const Batch batch = batch_at(corpus.train, starts, settings);
    optimizer.set_lr(settings.lr * (1 - static_cast<double>(step) / static_cast<double>(steps)));

    const auto began = Clock::now();
    optimizer.zero_grad();
    const Loss loss = objective(model.head(batch.contexts), batch);
    loss.value.backward();
    nn::clip_grad_norm_(parameters, 1);
    optimizer.step();
    run.losses.push_back(loss.value.item<double>());  // waits for the whole step
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - began).count());

    if (!std::isfinite(run.losses.back())) {
      throw std::runtime_error(fmt::format("{}: the loss is {} at step {}; try a lower --lr", name,
                                           run.losses.back(), step + 1));
    }
    if (step == steps / 2)
      allocations_when_warm = memory_stats(settings.device).upstream_allocations;
    show_progress(run, steps);
  }
  const MemoryStats memory = memory_stats(settings.device);
  run.peak_bytes = memory.peak_allocated_bytes;
  run.warm_allocations = memory.upstream_allocations - allocations_when_warm;
  std::ranges::sort(times);
  run.ms_per_step = times[times.size() / 2];
  optimizer.zero_grad();
  run.heldout_perplexity = perplexity(model, corpus.held_out, settings);
  return run;
}

}  // namespace

std::vector<Run> train_all(const Corpus& corpus, const Settings& settings) {
  const auto options = [&](const Batch& batch, Method method) {
    LossOptions all = settings.objective;
    all.labels = batch.next;
    all.method = method;
    return all;
  };
  // A mistake in the objective should show now, not once the teacher is trained.
  const Tensor id = zeros({1, 1}, DType::i64);
  distill(zeros({1, 2}), TopK{id, zeros({1, 1}), settings.tail},
          options({id, select(id, 1, 0)}, Method::fused));

  manual_seed(settings.seed + 1);
  Model teacher(corpus.vocab, settings.teacher_width, settings);
  const auto teach = [&](const Batch& batch) {
    const NoGrad no_grad;
    return teacher.head(batch.contexts);
  };
  // A real run reads these from a cache. Here they are made anew at every step.
  const auto teach_top = [&](const Batch& batch) {
    TopK top = top_k(teach(batch), std::min(settings.top_k, corpus.vocab),
                     {.temperature = settings.objective.temperature,
                      .chunk_rows = settings.objective.chunk_rows});
    top.tail = settings.tail;
    return top;
  };

  const Objective labels = [&](const Head& student, const Batch& batch) {
    return cross_entropy(student, batch.next, {.chunk_rows = settings.objective.chunk_rows});
  };
  const std::vector<std::pair<std::string, Objective>> ways{
      {"labels_only", labels},
      {"dense",
       [&](const Head& student, const Batch& batch) {
         return distill(logits(student), logits(teach(batch)), options(batch, Method::dense));
       }},
      {"fused",
       [&](const Head& student, const Batch& batch) {
         LossOptions in_place = options(batch, Method::fused);
         in_place.overwrite_logits = true;
         return distill(logits(student), logits(teach(batch)), in_place);
       }},
      {"chunked",
       [&](const Head& student, const Batch& batch) {
         return distill(student, teach(batch), options(batch, Method::fused));
       }},
      {"topk_dense",
       [&](const Head& student, const Batch& batch) {
         return distill(logits(student), teach_top(batch), options(batch, Method::dense));
       }},
      {"topk_chunked", [&](const Head& student, const Batch& batch) {
         return distill(student, teach_top(batch), options(batch, Method::fused));
       }}};

  std::vector runs{train("teacher", teacher, settings.teacher_steps, labels, corpus, settings)};
  for (const auto& [name, objective] : ways) {
    manual_seed(settings.seed);
    Model student(corpus.vocab, settings.width, settings);
    runs.push_back(train(name, student, settings.steps, objective, corpus, settings));
  }
  return runs;
}

}  // namespace compare
