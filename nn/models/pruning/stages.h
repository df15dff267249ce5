#pragma once
// Pruning measures the original, cuts a smaller model out of it, and refits that.

#include <fusel/nn/models/network.h>
#include <fusel/nn/pruning.h>

namespace fusel::nn {

inline constexpr std::array halves{Half::mixer, Half::feed_forward};

/// Sums over the tokens, in at least f32.
struct Importance {
  std::vector<double> layers;  // 1 - cos(input, output)
  /// For each half of each layer, the squared norm of what each unit adds to the result, relative
  /// to that of the result.
  std::vector<std::array<Tensor, 2>> units;
  Tensor channels;  // |output| of the norms
  /// By the name of a norm's weight: each entry's square in its input, relative to their mean.
  StateDict energy;
};

Importance measure(const Decoder::Network& original, const std::vector<TokenBatch>& batches);

/// Refits the output projections of `pruned`, whose layers visit the batches' device one at a time.
void refit(const Decoder::Network& original, const Decoder& pruned, const KeptParts& kept,
           const std::vector<TokenBatch>& batches);

/// [tokens, width], in at least f32.
Tensor token_rows(const Tensor& x);
/// 1 / the norm of each of those rows, as [tokens, 1]. A model reads only the direction of its
/// stream, and a few tokens have a thousand times the norm of the rest, so errors are relative.
Tensor inverse_norms(const Tensor& rows);

}  // namespace fusel::nn
