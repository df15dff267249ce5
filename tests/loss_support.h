#pragma once
// A call of a loss as data, and its comparison with the oracle.

#include <fusel/losses/detail/pass.h>
#include <fusel/losses/kernels/math/divergences.h>

#include "support.h"

namespace fusel::test {

struct Call {
  Student student{};
  std::optional<Teacher> teacher{};  // unset for cross_entropy(), whose labels are in `options`
  LossOptions options{};
  Tensor upstream{};  // 1 if undefined

  Loss operator()() const;
  /// The student's logits, or its hidden, weight and bias.
  Tensors inputs() const;
  Call with(Method method) const;
};

struct LogProbsCall {
  Student student{};
  Tensor ids{};
  LogProbsOptions options{};
  LogProbs upstream{};
};

std::string describe(const Call& call);

enum class Scale : std::uint8_t {
  real,  // errors are relative to the exact result
  tiny,  // a loss is judged against at least 1, and a gradient against the size of its terms
};

struct Errors {
  double loss = 0, gradient = 0;
};

/// Whether a bounded divergence from a teacher with every column is so near its ceiling that the
/// gradient by the logits is under a thousandth of its terms. Their rounding in f32 may then pass
/// 1e-4 of it. The call needs its upstream.
bool cancels(const Call& call);

/// Whether this device has the two paths for bf16 heads, which tests must then show that they
/// reach.
bool has_epilogues(Device device);

/// The accuracy that the fused losses promise.
Errors promised(DType dtype);

/// Runs the call forward and backward on fresh gradients, and returns its errors. f16 gets a loss
/// scale. It fails the test if a count or a shape is wrong, or a skipped row has a gradient.
Errors measure(Call call, Scale scale);
Errors measure(const LogProbsCall& call, Scale scale);

testing::AssertionResult within(Errors errors, Errors limits);

/// Whether the call keeps the promise for its student's dtype.
testing::AssertionResult accurate(const Call& call, Scale scale = Scale::real);

inline const std::vector<Divergence> divergences = all_divergences();
inline const std::vector<Tail> tails{Tail::bucket, Tail::renormalize_both, Tail::drop,
                                     Tail::renormalize_teacher};

inline bool allows(Divergence divergence, Tail tail) {
  return tail == Tail::bucket || tail == Tail::renormalize_both ||
         kernels::traits_of(divergence).takes_any_mass;
}

TopK top_k_of(const Tensor& logits, std::int64_t k, Tail tail = Tail::bucket);

}  // namespace fusel::test
