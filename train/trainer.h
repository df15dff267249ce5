#pragma once

#include <fusel/data/batches.h>
#include <fusel/dist/ranks.h>
#include <fusel/nn/optimizers.h>
#include <fusel/train/checkpoint.h>

// It is not named `train`, which would clash with many a function under `using namespace fusel`.
namespace fusel::training {

/// A loss, and other numbers that reach the log under their names. Each has one element.
struct Terms {
  Tensor loss;
  StateDict logged{};
};

/// Gives each term as its sum over the batch's counted positions, divided by `divisor`. The terms
/// of a step's batches then add up to its means. LossOptions has a field for the divisor. Ranks
/// may call it different numbers of times, so it must use no collective.
using LossFn = std::function<Terms(const data::Batch& batch, double divisor)>;

/// The means of a LossFn's terms over `tokens` counted positions of all ranks.
struct Scores {
  std::map<std::string, double> terms{};  ///< "loss" among them
  std::int64_t tokens = 0;
};

struct StepStats : Scores {
  double lr = 0, grad_norm = 0;
  std::int64_t all_tokens = 0;  ///< the positions of all ranks' batches, with prompts and padding
};

struct TrainerOptions {
  /// The learning rate of each step, from step 0. Without it the optimizer keeps its own.
  std::function<double(std::int64_t step)> schedule{};
  double clip = 1;  ///< the gradient's largest norm
  /// A module that is trained and checkpointed, but is no part of the saved model.
  nn::Module* auxiliary = nullptr;
  /// Without these, it joins the ranks that a launcher has started, if there are any.
  std::optional<dist::Ranks> ranks{};
};

/// The arithmetic of a training step, for any module and any loss. Every rank makes the same calls.
class Trainer {
 public:
  /// It distributes the optimizer, which must not have taken a step.
  Trainer(nn::Module& model, nn::Optimizer& optimizer, LossFn loss, TrainerOptions options = {});

  /// One step on the mean loss over all ranks' batches, whose gradients are summed in f32. It waits
  /// for the device once, at its end.
  StepStats step(std::span<const data::Batch> batches);
  std::int64_t steps_taken() const { return steps_taken_; }

  /// Adds the step, the weights and all state. The first rank gets the optimizer's.
  Checkpoint checkpoint(Checkpoint to = {}) const;
  void restore(const Checkpoint& checkpoint);

  /// As Module::train(), for both modules. They start in training.
  void train(bool training) const;
  nn::Module& model() const { return model_; }
  const LossFn& loss() const { return loss_; }
  const dist::Ranks& ranks() const { return ranks_; }

 private:
  nn::Module& model_;
  nn::Optimizer& optimizer_;
  LossFn loss_;
  TrainerOptions options_;
  std::vector<Tensor> parameters_ = optimizer_.parameters();
  dist::Ranks ranks_;
  std::int64_t steps_taken_ = 0;
};

/// Scores all rows under NoGrad. The ranks take turns, with the first one's batch_size.
Scores evaluate(const LossFn& loss, const data::Batches& batches, const dist::Ranks& ranks = {});
/// The same for each rank's own batches, of which it has at least one.
Scores evaluate(const LossFn& loss, std::span<const data::Batch> batches,
                const dist::Ranks& ranks = {});

/// AdamW for these modules' parameters that require a gradient. Only matrices decay.
std::unique_ptr<nn::AdamW> make_adamw(const std::vector<const nn::Module*>& modules,
                                      const nn::AdamWOptions& options);

/// Takes the gradient from each parameter that a pattern matches. That is a shell pattern for whole
/// parts of a name, as in "embed_tokens" or "layers.[0-3]".
void freeze(const nn::Module& model, const std::vector<std::string>& patterns);

}  // namespace fusel::training
