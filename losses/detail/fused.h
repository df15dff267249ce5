#pragma once
// Method::fused as a stateless pair of functions. Neither knows of a tape: record() wraps the pair
// in losses.cpp, a torch.autograd.Function wraps it in Python, and each keeps the saved tensors.

#include <fusel/losses/detail/pass.h>
#include <fusel/losses/log_probs.h>

#include <bitset>
#include <utility>

namespace fusel::losses {

/// What backward needs of a forward pass.
struct Saved {
  /// It keeps its tensors only if backward may read them, and its mask if there is a label_grad.
  Problem problem;
  bool recompute = false;
  PerInput<DType> dtypes{};
  /// Unless backward recomputes, it has either the gradients for an upstream of 1, or a kept chunk.
  PerInput<Tensor> unit_grads{};
  Tensor label_grad{};
  KeptChunk kept{};
  std::bitset<32> released{};  // These places had a tensor.

  /// Moves all tensors out, for a tape to keep.
  std::vector<Tensor> release();
  /// A copy with the tensors back in their places. `tensor(i)` gives the i-th of release().
  Saved with(const std::function<Tensor(std::size_t)>& tensor) const;
};

/// Takes from a finished forward pass what backward will need for the `wanted` gradients. It leaves
/// the problem's tensors in if backward reads them, or if `keeps_inputs`.
Saved save(Pass& pass, PerInput<bool> wanted, bool keeps_inputs = false);

/// Forms the loss, and prepares the gradients that problem.wanted asks for. If they take the memory
/// of the logits, any later use of the logits throws. A call that fails leaves the logits whole,
/// unless a kernel has written to them already.
std::pair<Loss, Saved> fused_forward(Problem problem, const LossOptions& options);

/// Unless `retained`, it may write the gradients over the saved tensors.
PerInput<Tensor> fused_backward(Saved saved, const Tensor& upstream, bool retained);

// The same pair for log_probs().

/// Checks a call, and fills its mask.
Problem log_probs_problem(const Student& student, const Tensor& ids, const LogProbsOptions& options,
                          Problem::Allocate allocate = empty);

/// Prepares the gradients that problem.wanted asks for, where the plan allows that.
std::pair<LogProbs, Saved> log_probs_forward(const Problem& problem, bool with_entropy);

/// If forward gave an entropy, either upstream may be undefined.
PerInput<Tensor> log_probs_backward(Saved saved, const LogProbs& upstream, bool retained);

}  // namespace fusel::losses
