#pragma once
// What the paths for heads share: a chunk's hidden states, and the GEMMs that carry a chunk's
// gradient of logits back to the head.

#include <fusel/losses/detail/pass.h>

namespace fusel::losses {

/// A head, with room for the hidden states of one chunk.
struct HeadChunk {
  HeadChunk(Side given, const Pass& pass);

  /// Copies a chunk's rows into `hidden`, and returns that part of it.
  Tensor gather(kernels::Chunk chunk);

  Side side;
  Tensor weight;  // [vocab, H], without the rows past vocab_size
  Tensor hidden;  // [chunk_rows, H]
};

/// Memory for a chunk's gradient of logits in the head's dtype, with rows of whole GEMM tiles. If
/// the plan keeps the chunk, it is pass.kept.
Tensor room_for_gradient(Pass& pass);

/// Fills pass.grads for a student that is a head, unless the plan leaves that to backward.
class HeadGradients {
 public:
  /// Tells the pass's kernels to write each chunk's gradient of logits to `grad_logits`.
  HeadGradients(Pass& pass, const HeadChunk& head, Tensor grad_logits);

  /// If `row_factors` is given, each row of the gradient of logits lacks its factor.
  void add(kernels::Chunk chunk, const Tensor& row_factors = {});

 private:
  /// `grad` is in the head's dtype. A low half is what the high half lost to rounding.
  void add_gemms(const Tensor& grad, bool first_chunk, bool low_half);

  const HeadChunk& head_;
  PerInput<Tensor>& grads_;
  KeptChunk* kept_;  // It is null unless the plan keeps the chunk.
  double factor_;
  Tensor grad_logits_, grad_hidden_, bias_factors_;
};

/// The backward of a forward pass that kept its chunk. `upstream` has an entry for each row.
PerInput<Tensor> finish_kept_chunk(const Problem& problem, const KeptChunk& kept,
                                   const Tensor& upstream);

}  // namespace fusel::losses
