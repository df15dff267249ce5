#pragma once
// A student that starts from the most important parts of a trained model. docs/pruning.md has the
// method.

#include <fusel/nn/decoder.h>

namespace fusel::nn {

/// What is unset stays as it is, unless `size` chooses it.
struct PrunedSize {
  /// The share of the layers' weights to keep. It chooses `layers` and `ffn`, or the one of them
  /// that is unset.
  std::optional<double> size{};
  /// The layers, the neurons and the query heads of each, and the hidden size.
  std::optional<std::int64_t> layers{}, ffn{}, heads{}, width{};

  friend bool operator==(const PrunedSize&, const PrunedSize&) = default;
};

/// The parts that were kept, in rising order, by their numbers in the original.
struct KeptParts {
  std::vector<std::int64_t> layers{}, channels{};
  std::vector<std::vector<std::int64_t>> neurons{}, heads{};  ///< of each of `layers`
};

struct Pruned {
  std::unique_ptr<Decoder> model;
  KeptParts kept;
};

/// Measures on `sequences` of token ids what matters most in `original`, keeps that, and refits it
/// to make up for the rest. It needs forward passes only. The result has the original's dtype and
/// tokenizer, and its device unless `device` names another, such as the CPU to save a GPU's memory.
Pruned prune(const Decoder& original, const std::vector<std::vector<std::int64_t>>& sequences,
             const PrunedSize& size, std::optional<Device> device = {});

}  // namespace fusel::nn
