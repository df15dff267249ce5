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

/// Fills pass.grads for a student that is a head.
class HeadGradients {
 public:
  /// Tells the pass's kernels to write each chunk's gradient of logits to `grad_logits`.
  HeadGradients(Pass& pass, const HeadChunk& head, Tensor grad_logits);

  /// If `row_factors` is given, each row of the gradient of logits lacks its factor, and the
  /// head's chunk of hidden states has it.
  void add(kernels::Chunk chunk, const Tensor& row_factors = {});

 private:
  /// `grad` is in the head's dtype. A low half is what the high half lost to rounding.
  void add_gemms(const Tensor& grad, bool first_chunk, bool low_half);

  const HeadChunk& head_;
  PerInput<Tensor>& grads_;
  double factor_;
  Tensor grad_logits_, grad_hidden_, ones_;
};

}  // namespace fusel::losses
