#include <fusel/tensor/detail/impl.h>
#include <fusel/train/detail/common.h>

#include <fnmatch.h>

#include <set>

namespace fusel::training {

Trainer::Trainer(nn::Module& model, nn::Optimizer& optimizer, LossFn loss, TrainerOptions options)
    : model_(model), optimizer_(optimizer), loss_(std::move(loss)), options_(std::move(options)) {
  std::set<const TensorImpl*> saved;
  for (const nn::Module* module : {&model, options_.auxiliary ? options_.auxiliary : &model}) {
    for (const Tensor& p : module->parameters()) saved.insert(&impl(p));
  }
  if (!std::ranges::all_of(parameters_, [&](const Tensor& p) { return saved.contains(&impl(p)); }))
    fail("Trainer: the optimizer has a parameter of another module; pass that as auxiliary");
  train(true);
  ranks_ = options_.ranks ? *options_.ranks
                          : dist::Ranks(dist::Communicator::world(parameters_[0].device()));
  optimizer_.distribute(ranks_);
}

void Trainer::train(bool training) const {
  model_.train(training);
  if (options_.auxiliary != nullptr) options_.auxiliary->train(training);
}

StepStats Trainer::step(std::span<const data::Batch> batches) {
  std::vector<double> sizes(2);
  for (const data::Batch& batch : batches) {
    sizes[0] += static_cast<double>(batch.counted);
    if (batch.tokens.defined()) sizes[1] += static_cast<double>(batch.tokens.numel());
  }
  sizes = ranks_.sum(sizes);
  const double counted = sizes[0];
  if (batches.empty() || counted == 0) fail("Trainer: a step needs batches with counted positions");

  optimizer_.zero_grad();
  // In bf16, a gradient that is 256 times smaller than the sum so far would be rounded away.
  for (const Tensor& p : parameters_) {
    if (batches.size() > 1 && size_of(p.dtype()) == 2 && p.requires_grad())
      p.set_grad(zeros(p.shape(), DType::f32, p.device()));
  }
  TermSums sums;
  for (const data::Batch& batch : batches) {
    const Terms terms = loss_(batch, counted / ranks_.size());  // The ranks' mean is taken.
    optimizer_.set_requires_gradient_sync(&batch == &batches.back());
    sums.add(terms);
    terms.loss.backward();
  }
  if (options_.schedule) optimizer_.set_lr(options_.schedule(steps_taken_));
  const Tensor norm = optimizer_.clip_and_step(options_.clip);
  optimizer_.zero_grad();
  ++steps_taken_;
  if (ranks_.size() > 1) ranks_.all_reduce(sums.values).mul_(1.0 / ranks_.size());
  const auto numbers = cat({sums.values, view(norm, {1}).to(DType::f64)}).to_vector<double>();
  return {{sums.named(numbers), static_cast<Int>(counted)},
          optimizer_.lr(),
          numbers.back(),
          static_cast<Int>(sizes[1])};
}

Checkpoint Trainer::checkpoint(Checkpoint to) const {
  const Tensor generators = empty({ranks_.size()}, DType::i64, ranks_.device());
  ranks_.all_gather(generators, get_rng_state().to(ranks_.device()));
  const bool are_equal = sum(generators != select(generators, 0, 0)).item<Int>() == 0;
  to.rng = are_equal ? narrow(generators, 0, 0, 1) : generators;
  to.step = steps_taken_;
  to.model = model_.state_dict();
  to.optimizer = optimizer_.state_dict();
  if (options_.auxiliary != nullptr) to.auxiliary = options_.auxiliary->state_dict();
  return to;
}

void Trainer::restore(const Checkpoint& checkpoint) {
  model_.load_state_dict(checkpoint.model);
  if (options_.auxiliary != nullptr) options_.auxiliary->load_state_dict(checkpoint.auxiliary);
  optimizer_.load_state_dict(checkpoint.optimizer);
  if (checkpoint.rng.defined() && checkpoint.rng.numel() > 0)
    set_rng_state(select(checkpoint.rng, 0, ranks_.rank() % checkpoint.rng.numel()));
  steps_taken_ = checkpoint.step;
}

std::unique_ptr<nn::AdamW> make_adamw(const std::vector<const nn::Module*>& modules,
                                      const nn::AdamWOptions& options) {
  nn::NamedTensors matrices, others;
  for (const nn::Module* module : modules) {
    for (const auto& [name, p] : module->named_parameters()) {
      if (p.requires_grad()) (p.dim() > 1 ? matrices : others).emplace_back(name, p);
    }
  }
  nn::AdamWOptions of_first = options;
  if (matrices.empty()) std::swap(matrices, others), of_first.weight_decay = 0;
  auto optimizer = std::make_unique<nn::AdamW>(matrices, of_first);
  optimizer->add_param_group({.params = others, .weight_decay = 0});
  return optimizer;
}

void freeze(const nn::Module& model, const std::vector<std::string>& patterns) {
  const nn::NamedTensors parameters = model.named_parameters();
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (const auto& [name, x] : parameters) {
      // A pattern matches whole parts of a name, so that layers.1 is not layers.10 too.
      if (fnmatch(("*." + pattern + ".*").c_str(), ("." + name + ".").c_str(), 0) != 0) continue;
      x.requires_grad_(false);
      found = true;
    }
    if (!found) {
      fail("--freeze {} matches no parameter; they have names such as {} and {}", brief(pattern),
           parameters.front().first, parameters[parameters.size() / 2].first);
    }
  }
  if (std::ranges::none_of(model.parameters(), &Tensor::requires_grad))
    fail("--freeze leaves no parameter to train");
}

}  // namespace fusel::training
