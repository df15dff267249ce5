#pragma once
// Both forms run under NoGrad with the model in eval(). Every rank calls them.

#include <fusel/train/trainer.h>

namespace fusel::train {

/// Over all rows, in order. The ranks take turns, and must have the same batch_size.
Scores evaluate(nn::Module& model, const LossFn& loss, const data::Batches& batches,
                const dist::Ranks& ranks = {});
/// Over each rank's own batches, of which it has at least one.
Scores evaluate(nn::Module& model, const LossFn& loss, std::span<const data::Batch> batches,
                const dist::Ranks& ranks = {});

}  // namespace fusel::train
