#pragma once

#include <fusel/ops/kernels/lanes.h>

namespace fusel::kernels {

enum class Form : std::uint8_t { softmax, log_softmax, logsumexp };

/// The row's largest value, and the sum of exp(x - largest).
template <class R, class T = typename R::Value>
FUSEL_HD Pair<T> exponential_sum(const R& row, Span x) {
  const T max = finite_or_zero(row.reduce(-infinity<T>(), Larger{}, [](T v) { return v; }, x));
  return {max, row.sum([=](T v) { return fast_exp(v - max); }, x)};
}

/// Along one dimension, with lse = max + log Σ exp(x - max): y = exp(x - lse), x - lse, or lse
/// itself. The grid has a row for each run along that dimension.
struct Softmax {
  Form form;
  Lanes in, out;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Span x = in[row.index], y = out[row.index];
    const Pair<T> found = exponential_sum(row, x);
    const T max = found.first, log_sum = std::log(found.second), inverse = 1 / found.second;
    if (form == Form::softmax) {
      row.map(y, [=](T v) { return fast_exp(v - max) * inverse; }, x);
    } else if (form == Form::log_softmax) {
      row.map(y, [=](T v) { return (v - max) - log_sum; }, x);
    } else if (row.is_leader()) {
      y.set(0, max + log_sum);
    }
  }
};

/// With g the upstream gradient, and the output y saved (the input x for logsumexp):
///
///   softmax       dx = y · (g - Σ g y)
///   log_softmax   dx = g - exp(y) · Σ g
///   logsumexp     dx = g · softmax(x)
struct SoftmaxBackward {
  Form form;
  Lanes upstream, saved, out;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Span g = upstream[row.index], s = saved[row.index], dx = out[row.index];
    if (form == Form::softmax) {
      const T mean = row.sum([](T g, T y) { return g * y; }, g, s);
      row.map(dx, [=](T g, T y) { return y * (g - mean); }, g, s);
    } else if (form == Form::log_softmax) {
      const T total = row.sum([](T g) { return g; }, g);
      row.map(dx, [=](T g, T y) { return g - fast_exp(y) * total; }, g, s);
    } else {
      const Pair<T> found = exponential_sum(row, s);
      const T factor = found.second == 0 ? 0 : g.get<T>(0) / found.second;
      row.map(dx, [=](T x) { return fast_exp(x - found.first) * factor; }, s);
    }
  }
};

}  // namespace fusel::kernels
