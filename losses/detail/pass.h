#pragma once
// One pass of a fused loss over all its rows. The plan's path does the work; paths/ has those for
// heads.

#include <fusel/losses/detail/plan.h>

namespace fusel::losses {

/// The rows with the counted ones first, so that no GEMM is spent on the others. Unless their
/// number is known, making it waits for the device.
struct RowOrder {
  RowOrder() = default;
  explicit RowOrder(const Problem& problem);

  kernels::Chunk chunk(Index first, Index count) const;
  kernels::Chunk skipped() const { return chunk(counted, list.numel() - counted); }

  Tensor list;  // [rows]
  Index counted = 0;
  double max_weight = 0;
  /// This is RowMask::scale. If the host has not waited, a divisor on the device counts as the
  /// number of rows.
  double scale = 1;
};

/// What forward leaves under Plan::keeps_chunk: the gradient of logits for an upstream of 1.
struct KeptChunk {
  Tensor gradient{};     // [counted rows, the vocabulary with padding]
  Tensor row_factors{};  // If it is defined, each row of the gradient lacks its entry here.
};

class Pass {
 public:
  /// Without an upstream gradient this is the forward pass, which forms the wanted gradients unless
  /// the plan leaves them to backward. With one it always forms them.
  explicit Pass(Problem given, const Tensor& upstream = {});

  void run();

  // What the paths work with.

  bool is_backward() const { return upstream_.defined(); }
  /// Launches the row kernel on these rows.
  void row_loss(kernels::Chunk chunk);
  /// Calls f for each chunk of the counted rows, and then settles the skipped ones.
  void each_chunk(const std::function<void(kernels::Chunk)>& f);

  Problem problem;
  RowOrder order;  // It is filled only if a side is a head.
  Plan plan;
  kernels::RowLoss args{};

  // What they give.

  Tensor report;           // [statistics, rows]
  PerInput<Tensor> grads;  // A head's may be wider than its dtype.
  Tensor label_grad;       // [rows]; see kernels::Rescale.
  KeptChunk kept;
  bool wrote_logits = false;

 private:
  void point_at_logits();

  Tensor upstream_;
};

void run_chunked(Pass& pass);
/// It gives up, and returns false, on two heads that are too close for quantized logits.
bool run_epilogue(Pass& pass);

/// The path of this thread's latest pass, by which tests know what they have covered.
Path last_path();

}  // namespace fusel::losses
