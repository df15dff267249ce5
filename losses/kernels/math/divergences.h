#pragma once
// A divergence is a sum of one term for each bin, and a functor gives that term. To add one, write
// its functor and name it in with_divergence(): no kernel changes.

#include <fusel/losses/losses.h>
#include <fusel/tensor/backend/math.h>

namespace fusel::kernels {

/// A probability with its logarithm, which is still exact where the value has underflowed.
template <class T>
struct Prob {
  T value, log;
  bool none;  // truly 0; kept apart so that a divergence which needs no log does not pay for one

  FUSEL_HD static Prob from_log(T log) { return {fast_exp(log), log, log == -infinity<T>()}; }
  FUSEL_HD static Prob from_value(T value) { return {value, fast_log(value), value == 0}; }

  /// value * x, with 0 * anything = 0 and tiny * inf = inf.
  FUSEL_HD T times(T x) const {
    const T product = x == infinity<T>() ? x : value * x;
    return none ? 0 : product;
  }
};

/// `slope` is the derivative by log q, up to any multiple of q. The gradient of a row's divergence
/// by one logit is then slope - q * Σ slope.
template <class T>
struct Term {
  T value, slope;
};

struct CrossEntropy {
  template <class T>
  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    return {p.times(-q.log), -p.value};
  }
};

struct ForwardKl {
  template <class T>
  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    return {p.times(p.log - q.log), -p.value};
  }
};

struct ReverseKl {
  template <class T>
  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    const T value = q.times(q.log - p.log);
    return {value, value};
  }
};

template <class T>
struct JensenShannon {
  T beta, rest;  // β and 1 - β, neither 0 nor subnormal

  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    // The mixture is formed relative to the larger of p and q, so it cannot underflow. Past a gap
    // of 1000 the smaller is 0 in any precision; the cap also clears infinities, and inf - inf.
    const bool p_leads = p.log > q.log;
    const T gap = smaller(T{1000}, std::abs(p.log - q.log));
    const T ratio = fast_exp(-gap), lead = fast_exp(p_leads ? p.log : q.log);
    const T log_mixture = fast_log_of_normal(p_leads ? beta + rest * ratio : rest + beta * ratio);
    const T of_lead = -lead * log_mixture, of_other = ratio * (of_lead - lead * gap);
    const T slope = rest * (p_leads ? of_other : of_lead);
    return {beta * (p_leads ? of_lead : of_other) + slope, slope};
  }
};

/// Whether a divergence makes sense for a teacher whose mass is not 1.
constexpr bool takes_any_mass(Divergence divergence) {
  return divergence == Divergence::cross_entropy || divergence == Divergence::forward_kl;
}

template <class T, class F>
FUSEL_HD void with_divergence(Divergence divergence, double beta, F f) {
  switch (divergence) {
    case Divergence::cross_entropy: return f(CrossEntropy{});
    case Divergence::forward_kl: return f(ForwardKl{});
    case Divergence::reverse_kl: return f(ReverseKl{});
    case Divergence::jsd:
      return f(JensenShannon<T>{larger(T(beta), std::numeric_limits<T>::min()), T(1 - beta)});
  }
}

}  // namespace fusel::kernels
