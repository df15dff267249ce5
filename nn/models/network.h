#pragma once

#include <fusel/nn/decoder.h>
#include <fusel/nn/models/layers/layer.h>

#include <span>

namespace fusel::nn {

inline const std::string head_name = "lm_head";

/// A Decoder's layers, and its forward pass.
struct Decoder::Network {
  Network(ModelSpec given, const MakeParameter& make);

  /// There is a state for each layer, or none at all. `wanted` are the layers whose outputs are.
  DecoderOutput operator()(TokenBatch batch, std::span<const LayerState> states = {},
                           const std::vector<Int>& wanted = {}) const;
  // The two things that come before the layers.
  Tensor embed(const TokenBatch& batch) const;
  void add_positions(TokenBatch& batch) const;
  /// Throws unless each sequence has 1 to max_positions ids of the vocabulary. A message calls it
  /// `what`, and numbers it from `first`.
  void require_fit(const std::vector<std::vector<Int>>& sequences, const char* what,
                   std::uint64_t first = 0) const;

  ModelSpec spec;
  DecoderOptions options;
  Tokenizer tokenizer;
  bool tokenizer_was_set = false;
  Tensor tokens, positions, output;                  // The embeddings, and the head's weight.
  std::vector<std::shared_ptr<const Layer>> layers;  // A checkpoint may outlive the model.
  std::unique_ptr<Norm> final_norm;
};

}  // namespace fusel::nn
