#pragma once
// The losses as plain f64 loops over probabilities. It shares no code with the library.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace oracle {

using Values = std::vector<double>;
using Int = std::int64_t;

/// Logits or probabilities [rows, width]; or, with a weight [width, hidden], a head.
struct Model {
  Values values{}, weight{}, bias{};
  Int width = 0, hidden = 0;
  double scale = 1, softcap = 0;
};

struct Problem {
  Int rows = 0, length = 0, vocab = 0;  // length is that of a sequence
  Model student{}, teacher{};
  std::string target = "none";  // or logits, probs, top_k
  Values ids{}, logprobs{}, tail_logprob{};
  std::string divergence = "forward_kl", tail = "bucket", reduction = "mean";
  double beta = 0.5, temperature = 1, soft_weight = 1, hard_weight = 0, smoothing = 0, z_loss = 0;
  Values labels{}, weights{};
  double ignore_index = -100;
  bool shift = false;
  std::optional<double> divisor{};
  Values upstream{};
  /// Total variation takes q to be above p if log(q / p) is above this.
  double tie = 0;
};

/// A gradient, and what it would be if none of its terms cancelled.
struct Gradient {
  Values exact{}, terms{};
};

struct Answer {
  Values value{}, hard{}, soft{};
  double count = 0, weight_sum = 0, correct = 0, entropy = 0, agreement = 0, soft_entropy = 0;
  Gradient logits{}, hidden{}, weight{}, bias{};
};

Answer solve(const Problem& problem);

/// log_probs() at problem.ids. `value` gets the values and `soft` the entropies, whose upstream
/// gradients are problem.upstream and `entropy_upstream`. `hard` gets each row's argmax.
Answer solve_log_probs(const Problem& problem, const Values& entropy_upstream);

}  // namespace oracle
