#pragma once
// Σ exp(z) without overflow, in one pass: the sum is kept relative to the largest z so far.

#include <fusel/tensor/kernels/math.h>

namespace fusel::kernels {

template <class T>
struct Mass {
  T top = -infinity<T>();
  T sum = 0;  // of exp((z - top) * rate)
};

/// Combines masses, or pairs of them.
template <class T>
struct AddMass {
  T rate;

  /// The sum as it is relative to a top that is no lower.
  FUSEL_HD T below(Mass<T> mass, T top) const {
    return mass.sum * fast_exp(mass.top - finite_or_zero(top), rate);
  }

  /// Takes in a tile of values.
  template <class Tile>
  FUSEL_HD Mass<T> with(Mass<T> mass, Tile tile, const T* z) const {
    const T top = tile.fold(mass.top, Larger{}, [=](int k) { return z[k]; });
    const auto term = [z, shift = finite_or_zero(top), rate = rate](int k) {
      return fast_exp(z[k] - shift, rate);
    };
    return {top, below(mass, top) + tile.fold(T{0}, Add{}, term)};
  }

  FUSEL_HD Mass<T> operator()(Mass<T> a, Mass<T> b) const {
    const T top = larger(a.top, b.top);
    return {top, below(a, top) + below(b, top)};
  }
  FUSEL_HD Pair<Mass<T>> operator()(Pair<Mass<T>> a, Pair<Mass<T>> b) const {
    return {(*this)(a.first, b.first), (*this)(a.second, b.second)};
  }

  /// Over a group, with one exponential a lane.
  template <class Group>
  FUSEL_HD Mass<T> all(Group group, Mass<T> own) const {
    const T top = group.all(own.top, Larger{});
    return {top, group.all(below(own, top), Add{})};
  }
  template <class Group>
  FUSEL_HD Pair<Mass<T>> all(Group group, Pair<Mass<T>> own) const {
    return {all(group, own.first), all(group, own.second)};
  }
};

}  // namespace fusel::kernels
