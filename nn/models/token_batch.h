#pragma once

#include <fusel/nn/models/rope.h>

#include <map>

namespace fusel::nn {

/// What a forward pass is given, in training, prefill and decoding alike. All that changes from one
/// decoding step to the next is on the device, except for `max_len`, which need only be a bound.
struct TokenBatch {
  /// Each row is one sequence from its start, or else is filled by documents of these lengths.
  static TokenBatch of_rows(const Tensor& ids, const std::vector<Int>& documents = {});

  Tensor ids;  // [batch, time]
  /// Each token's position in its sequence, and the length that its sequence has so far. Both
  /// broadcast to [batch, time].
  Tensor positions, seq_lens;
  Int max_len = 0;
  /// As in AttentionMask. They stay on the host, where cuDNN's plans are made.
  std::vector<Int> documents{};
  /// Whether each row is one more token of the sequence in the layers' states.
  bool decodes = false;
  /// The forward pass fills this in, since many layers share a RoPE.
  std::map<const Rope*, Rope::Tables> rope{};
};

}  // namespace fusel::nn
