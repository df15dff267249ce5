#pragma once
// A divergence is D = Σ f(p, q) over bins, which are the columns of a row, or a top k and its tail.
// Its functor gives f for one bin, and the slope s = ∂f / ∂ log q. Since ∂ log q[i] / ∂ z[j] is
// [i = j] - q[j], the gradient by a logit is
//
//   ∂D / ∂z[j] = s[j] - q[j] · Σ s
//
// Adding any multiple of q to the slopes leaves that unchanged, so a functor may drop such a part.

#include <fusel/losses/losses.h>
#include <fusel/tensor/backend/math.h>

namespace fusel::kernels {

/// A probability with its logarithm, which is still exact where the value has underflowed.
template <class T>
struct Prob {
  T value, log;
  bool none;  // Whether it is truly 0. A divergence that needs no log then does not pay for one.

  FUSEL_HD static Prob from_log(T log) { return {fast_exp(log), log, log == -infinity<T>()}; }
  FUSEL_HD static Prob from_value(T value) { return {value, fast_log(value), value == 0}; }

  /// value * x, with 0 * anything = 0 and tiny * inf = inf.
  FUSEL_HD T times(T x) const {
    const T product = x == infinity<T>() ? x : value * x;
    return none ? 0 : product;
  }
};

template <class T>
struct Term {
  T value, slope;
};

/// What the checks, the parsers and the tests know of a divergence.
struct DivergenceTraits {
  const char* name = nullptr;
  /// Whether it makes sense for a teacher whose mass is not 1. If not, Probs are renormalised, and
  /// the tails that drop mass are refused.
  bool takes_any_mass = false;
  /// The least mass that a top k's tail is taken to have when it is inferred as 1 - Σ p.
  double least_tail = 0;
};

/// f = -p log q, and s = -p.
struct CrossEntropy {
  static constexpr DivergenceTraits traits() {
    return {.name = "cross_entropy", .takes_any_mass = true};
  }

  template <class T>
  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    return {p.times(-q.log), -p.value};
  }
};

/// f = p log(p / q), and s = -p.
struct ForwardKl {
  static constexpr DivergenceTraits traits() {
    return {.name = "forward_kl", .takes_any_mass = true};
  }

  template <class T>
  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    return {p.times(p.log - q.log), -p.value};
  }
};

/// f = q log(q / p), and s = f + q, whose q is dropped. A tail that has rounded to 0 would make f
/// infinite, so it counts as the rounding error of f32.
struct ReverseKl {
  static constexpr DivergenceTraits traits() {
    return {.name = "reverse_kl", .least_tail = 0x1p-24};
  }

  template <class T>
  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    const T value = q.times(q.log - p.log);
    return {value, value};
  }
};

/// f = β p log(p / m) + (1 - β) q log(q / m) with m = βp + (1 - β)q, and s = (1 - β) q log(q / m).
///
/// m may underflow where its logarithm is fine, so it is formed relative to the larger of p and q.
/// Call that one the lead, and let gap = |log p - log q| and ratio = exp(-gap). Then
///
///   log(m / lead) = log(the lead's share + the other's share · ratio)
///   lead · log(lead / m)   = -lead · log(m / lead)
///   other · log(other / m) = ratio · (lead · log(lead / m) - lead · gap)
template <class T>
struct JensenShannon {
  static constexpr DivergenceTraits traits() { return {.name = "jsd"}; }

  T beta, rest;  // These are β and 1 - β, and neither is 0 or subnormal.

  FUSEL_HD Term<T> operator()(Prob<T> p, Prob<T> q) const {
    const bool p_leads = p.log > q.log;
    // Past a gap of 1000 the ratio is 0 in any precision. The cap also replaces inf and inf - inf.
    const T gap = smaller(T{1000}, std::abs(p.log - q.log));
    const T ratio = fast_exp(-gap), lead = fast_exp(p_leads ? p.log : q.log);
    const T log_mixture = fast_log_of_normal(p_leads ? beta + rest * ratio : rest + beta * ratio);
    const T lead_term = -lead * log_mixture, other_term = ratio * (lead_term - lead * gap);
    const T slope = rest * (p_leads ? other_term : lead_term);
    return {beta * (p_leads ? lead_term : other_term) + slope, slope};
  }
};

/// Calls f with the divergence's functor. The switch has no default, so that the compiler points
/// here when an enumerator is added.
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

/// The name is null for a value that is no divergence.
FUSEL_HD DivergenceTraits traits_of(Divergence divergence) {
  DivergenceTraits traits;
  with_divergence<float>(divergence, 0.5, [&](auto functor) { traits = functor.traits(); });
  return traits;
}

}  // namespace fusel::kernels
