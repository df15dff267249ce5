#pragma once

#include "commands.h"

namespace distill {

/// These are means over the tokens.
struct Scores {
  double nll = 0;
  std::optional<double> kl{}, agreement{};  // These need a teacher, or batches from a cache.
  double loss = 0;                          // This is the objective, if one is given.
  Int tokens = 0;
};

/// Scores a model on the first `rows` of `batches`, `batch` at a time. Every rank calls it, and
/// takes its turn at them.
struct Evaluator {
  Scores operator()(const nn::Decoder& model, const data::Batches& batches,
                    Int rows = INT64_MAX) const;

  const Settings& settings;
  Int batch;
  const nn::Decoder* teacher = nullptr;
  /// Whether `loss` is wanted, which is the soft and hard terms of a run with these settings.
  bool with_objective = false;
};

}  // namespace distill
