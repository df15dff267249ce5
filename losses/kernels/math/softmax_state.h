#pragma once
// The online softmax of Milakov and Gimelshein. Σ exp(z / T) is summed in one pass and without
// overflow, because the sum is kept relative to the largest z so far and rescaled when that grows.

#include <fusel/tensor/backend/math.h>

namespace fusel::kernels {

/// Over some columns, logsumexp(z / T) = max / T + log(sum_exp).
template <class T>
struct SoftmaxState {
  T max = -infinity<T>();
  T sum_exp = 0;  // Σ exp((z - max) / T)
};

/// Merges states, or pairs of them:
///
///   max = max(a.max, b.max)
///   sum_exp = a.sum_exp · exp((a.max - max) / T) + b.sum_exp · exp((b.max - max) / T)
///
/// A maximum of -inf is subtracted as 0, so that columns without mass give 0 and not NaN.
template <class T>
struct MergeStates {
  T inv_temperature;

  /// The state's sum relative to `max`, which is no lower than its own.
  FUSEL_HD T rescaled(SoftmaxState<T> state, T max) const {
    return state.sum_exp * fast_exp(state.max - finite_or_zero(max), inv_temperature);
  }

  /// Takes in a tile of logits.
  template <class Tile>
  FUSEL_HD SoftmaxState<T> with(SoftmaxState<T> state, Tile tile, const T* z) const {
    const T max = tile.fold(state.max, Larger{}, [=](int k) { return z[k]; });
    const auto term = [z, shift = finite_or_zero(max), rate = inv_temperature](int k) {
      return fast_exp(z[k] - shift, rate);
    };
    return {max, rescaled(state, max) + tile.fold(T{0}, Add{}, term)};
  }

  FUSEL_HD SoftmaxState<T> operator()(SoftmaxState<T> a, SoftmaxState<T> b) const {
    const T max = larger(a.max, b.max);
    return {max, rescaled(a, max) + rescaled(b, max)};
  }
  FUSEL_HD Pair<SoftmaxState<T>> operator()(Pair<SoftmaxState<T>> a,
                                            Pair<SoftmaxState<T>> b) const {
    return {(*this)(a.first, b.first), (*this)(a.second, b.second)};
  }

  /// Merges over a group of threads. Reducing the maxima first costs each lane one exponential,
  /// where a tree of merges would cost it two at every level.
  template <class Group>
  FUSEL_HD SoftmaxState<T> all(Group group, SoftmaxState<T> own) const {
    const T max = group.all(own.max, Larger{});
    return {max, group.all(rescaled(own, max), Add{})};
  }
  template <class Group>
  FUSEL_HD Pair<SoftmaxState<T>> all(Group group, Pair<SoftmaxState<T>> own) const {
    return {all(group, own.first), all(group, own.second)};
  }
};

}  // namespace fusel::kernels
