#pragma once
// Σ exp(z) without overflow, in one pass: the sum is kept relative to the largest z so far.

#include <fusel/tensor/backend/math.h>

namespace fusel::kernels {

template <class T>
struct SoftmaxState {
  T top = -infinity<T>();
  T sum = 0;  // of exp((z - top) * rate)
};

/// Combines masses, or pairs of them.
template <class T>
struct MergeStates {
  T rate;

  /// The sum as it is relative to a top that is no lower.
  FUSEL_HD T below(SoftmaxState<T> mass, T top) const {
    return mass.sum * fast_exp(mass.top - finite_or_zero(top), rate);
  }

  /// Takes in a tile of values.
  template <class Tile>
  FUSEL_HD SoftmaxState<T> with(SoftmaxState<T> mass, Tile tile, const T* z) const {
    const T top = tile.fold(mass.top, Larger{}, [=](int k) { return z[k]; });
    const auto term = [z, shift = finite_or_zero(top), rate = rate](int k) {
      return fast_exp(z[k] - shift, rate);
    };
    return {top, below(mass, top) + tile.fold(T{0}, Add{}, term)};
  }

  FUSEL_HD SoftmaxState<T> operator()(SoftmaxState<T> a, SoftmaxState<T> b) const {
    const T top = larger(a.top, b.top);
    return {top, below(a, top) + below(b, top)};
  }
  FUSEL_HD Pair<SoftmaxState<T>> operator()(Pair<SoftmaxState<T>> a,
                                            Pair<SoftmaxState<T>> b) const {
    return {(*this)(a.first, b.first), (*this)(a.second, b.second)};
  }

  /// Over a group, with one exponential a lane.
  template <class Group>
  FUSEL_HD SoftmaxState<T> all(Group group, SoftmaxState<T> own) const {
    const T top = group.all(own.top, Larger{});
    return {top, group.all(below(own, top), Add{})};
  }
  template <class Group>
  FUSEL_HD Pair<SoftmaxState<T>> all(Group group, Pair<SoftmaxState<T>> own) const {
    return {all(group, own.first), all(group, own.second)};
  }
};

}  // namespace fusel::kernels
