#pragma once
// The two ops by which the tokens of a Gated DeltaNet see earlier ones.

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/tensor.h>

namespace fusel {

/// Where each token of a [batch, time] stands. The tensors are contiguous i64, and are not checked.
struct Timeline {
  Tensor positions;  // [batch, time], in its document
  /// As in AttentionMask, with the token at which each starts and the last ends. Without them, each
  /// row is one.
  std::vector<Int> documents{};
  Tensor starts{};
  /// [batch, time]: in generation, which of the kept states is each token's. A document then starts
  /// at position 0, or else is one token that follows its state.
  Tensor places{};
};

inline constexpr Int conv_taps = 4;

/// y[t] = silu(Σ weight[:, 3 - j] · x[t - j]) over the j < 4 that lie in t's document. x is [batch,
/// time, channels], and the weight [channels, 4]. In generation, `history` is [places, 4,
/// channels].
Tensor short_conv(const Tensor& x, const Tensor& weight, const Timeline& timeline,
                  const Tensor& history = {});

struct DeltaHeads {
  Int values() const { return value_heads * value_dim; }
  Int channels() const { return 2 * key_heads * key_dim + values(); }

  Int key_heads, key_dim, value_heads, value_dim;
};

/// Each head has a state S [key_dim, value_dim], which is 0 at the start of a document:
///
///   S = α S,   S += k β (v - kᵀ S),   y = qᵀ S / √key_dim
///
/// `qkv` has each token's queries, keys and values side by side. q and k are made unit vectors, and
/// serve a run of value heads each. log α and log β are [batch, time, value_heads], in the compute
/// dtype. The result is [batch, time, value_heads, value_dim]. In generation, `states` is [places,
/// value_heads, key_dim, value_dim], in the compute dtype.
Tensor gated_delta_rule(const Tensor& qkv, const Tensor& log_decay, const Tensor& log_rate,
                        const DeltaHeads& heads, const Timeline& timeline,
                        const Tensor& states = {});

}  // namespace fusel
