#pragma once

#include <fusel/nn/decoder.h>
#include <fusel/nn/models/block.h>

#include <span>

namespace fusel::nn {

inline const std::string head_name = "lm_head";

/// A Decoder's layers, and its forward pass.
struct Decoder::Network {
  Network(Decoder& owner, ModelSpec given, const MakeParameter& make);

  /// `segments` fill the rows of `ids`. Without any, each row is one sequence from its start. There
  /// is a cache for each layer, or none at all.
  DecoderOutput operator()(const Tensor& ids, const std::vector<Segment>& segments,
                           std::span<KvCache> caches,
                           const std::vector<std::int64_t>& layers = {}) const;

  ModelSpec spec;
  DecoderOptions options;
  Tokenizer tokenizer;
  bool tokenizer_was_set = false;
  std::unique_ptr<Embedding> tokens, positions, output;
  std::vector<std::shared_ptr<Block>> blocks;  // A checkpoint may outlive the model.
  std::unique_ptr<Norm> final_norm;
};

}  // namespace fusel::nn
