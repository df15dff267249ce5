#pragma once

#include <fusel/losses/kernels/head_gemm.h>
#include <fusel/losses/kernels/math/quantizer.h>
#include <fusel/losses/kernels/math/sparse_terms.h>
#include <fusel/tensor/backend/cuda/group.cuh>

namespace fusel::kernels {

/// What the row kernel would find by passes over a row, from the sums of its tiles and from its
/// slots. All of a block's threads make the same calls, and get the same results.
class MergedTiles {
 public:
  RestOfRow<float> rest;

  /// `slots` are loaded already. They are not looked at if the head has no lists.
  __device__ MergedTiles(const HeadGemm& head, Index row, Slots<float> slots)
      : head_(head), first_(row * head.tiles), slots_(slots) {
    rest.max =
        over_tiles(-infinity<float>(), Larger{}, [&](Index i) { return head.sums.origin[i]; });
    soft_ = hard_ = moments(0);
    if (head.sums.sum[1] != nullptr) hard_ = moments(1);
    rest.soft_sum = soft_.first;
    rest.hard_sum = hard_.first;
  }

  __device__ int argmax() const {
    const Peak<float> outside = over_tiles(Peak<float>::none(), HigherPeak{}, [&](Index i) {
      return Peak<float>{head_.sums.max[i], head_.sums.argmax[i]};
    });
    return static_cast<int>(HigherPeak{}(outside, highest_slot()).column);
  }

  /// At the head's temperature, or else at 1. Without the tiles' moments only the normaliser holds.
  __device__ Entropy<float> entropy(bool soft) const {
    const float inv_temperature = soft ? head_.inv_temperature : 1;
    const Peak<float> slot = highest_slot();
    const bool slot_leads = slot.value >= rest.max;
    const float max = slot_leads ? slot.value : rest.max;
    const Pair<float> sums = shifted(soft ? soft_ : hard_, rest.max, max, inv_temperature) +
                             over_slots(Pair<float>{}, Add{}, [&](int i) {
                               const auto e =
                                   Prob<float>::from_log((slots_.logit[i] - max) * inv_temperature);
                               const bool leads = slot_leads && slots_.id[i] == slot.column;
                               return Pair<float>{leads ? e.log : e.value, e.times(e.log)};
                             });
    if (slot_leads) return {max, sums};
    // No column need lie at `max`, so the sum may be too small to have 1 taken from it.
    const float log_sum = logf(sums.first);
    return {max, log_sum, log_sum - sums.second / sums.first};
  }

  __device__ RowStats<float> stats(const Objective& objective) const {
    RowStats<float> stats;
    if (objective.metrics) {
      stats.argmax = argmax();
      stats.entropy = stats.soft_entropy = entropy(true).value;
      if (head_.inv_temperature != 1) stats.entropy = entropy(false).value;
    }
    if (objective.smoothing > 0) {
      const float max = larger(rest.max, highest_slot().value);
      const auto below = [=](float z, float count, float depth) {
        return z == -infinity<float>() ? Pair<float>{}
                                       : Pair<float>{count, count * (z - max) - depth};
      };
      const TileSums& sums = head_.sums;
      const Pair<float> finite =
          over_tiles(Pair<float>{}, Add{},
                     [&](Index i) {
                       return below(sums.origin[i], sums.finite_columns[i], sums.depth[i]);
                     }) +
          over_slots(Pair<float>{}, Add{}, [&](int i) { return below(slots_.logit[i], 1, 0); });
      stats.finite_columns = finite.first;
      stats.mean_logit = max + finite.second / finite.first;
    }
    return stats;
  }

  /// For two rows of quantized logits, this is (tolerance · ‖q - p‖)² less the variance that the
  /// codes add to q - p. Near p = q every divergence's gradient is a multiple of that difference.
  ///
  /// The maxima are exact, and two tiles' differ no more than some column's values do. So they give
  /// a lower bound on the norm. The tolerance leaves the rest of the promised 5e-3 to bf16.
  __device__ float margin_over(const MergedTiles& other) const {
    constexpr float tolerance = 2.5e-3;
    return over_tiles(0.F, Add{}, [&](Index i) {
      const auto [q, q_variance] = top_and_variance(i);
      const auto [p, p_variance] = other.top_and_variance(i);
      const float allowed = tolerance * (q - p);
      return allowed * allowed - q_variance - p_variance;
    });
  }

 private:
  /// Gives the probability of a tile's maximum, and the others' variance. A deeper column has a
  /// coarser code but less mass, so that each adds about top · p · error² or less.
  __device__ Pair<float> top_and_variance(Index i) const {
    const TileSums& sums = head_.sums;
    const float top = fast_exp(sums.origin[i] - rest.max, head_.inv_temperature) / rest.soft_sum;
    const float error = Quantizer{fabsf(sums.quantizer[i])}.error_near_top();
    return {top, top * top * larger(sums.sum[0][i] - 1, 0.F) * error * error};
  }

  /// Takes Σ exp(u) and Σ exp(u) · u from one origin of u to a higher one.
  __device__ static Pair<float> shifted(Pair<float> sums, float from, float to,
                                        float inv_temperature) {
    const auto unit = Prob<float>::from_log((from - finite_or_zero(to)) * inv_temperature);
    const float moment = unit.value * (sums.second + sums.first * unit.log);
    return {unit.value * sums.first, unit.value == 0 ? 0 : moment};
  }

  __device__ Pair<float> moments(int which) const {
    const TileSums& sums = head_.sums;
    return over_tiles(Pair<float>{}, Add{}, [&](Index i) {
      const float moment = sums.moment[which] != nullptr ? sums.moment[which][i] : 0;
      return shifted({sums.sum[which][i], moment}, sums.origin[i], rest.max,
                     which == 0 ? head_.inv_temperature : 1);
    });
  }

  __device__ Peak<float> highest_slot() const {
    return over_slots(Peak<float>::none(), HigherPeak{}, [&](int i) {
      return Peak<float>{slots_.logit[i], static_cast<float>(slots_.id[i])};
    });
  }

  template <class V, class Combine, class F>
  __device__ V over_tiles(V total, Combine combine, F f) const {
    for (int tile = threadIdx.x; tile < head_.end_tile; tile += blockDim.x)
      total = combine(total, f(first_ + tile));
    return ThreadBlock::all(total, combine);
  }

  template <class V, class Combine, class F>
  __device__ V over_slots(V identity, Combine combine, F f) const {
    if (head_.lists.slots == 0) return identity;
    return slots_.reduce(ThreadBlock{}, head_.lists.slots, identity, combine, f);
  }

  const HeadGemm& head_;
  Index first_;
  Slots<float> slots_;
  Pair<float> soft_, hard_;
};

}  // namespace fusel::kernels
