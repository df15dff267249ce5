#pragma once
// The products of a head, a chunk of rows at a time.

#include <fusel/losses/detail/sweep.h>

namespace fusel::losses {

/// A head and the workspace for one chunk of its rows.
class HeadChunks {
 public:
  enum class Holds : std::uint8_t {
    /// In at least f32: rounding them to 16 bits would ruin the gradient of a student that is close
    /// to its teacher.
    logits,
    /// The same, and their gradient is not rounded either.
    logits_and_wide_gradient,
    /// For exp_epilogue_loss(), and `nothing` if that needs no gradient.
    exponentials,
    nothing,
  };

  HeadChunks(Side head, Index vocab, Index chunk_rows, Holds holds = Holds::logits);

  /// Computes a chunk's logits, which stand until the next call.
  kernels::Source logits(kernels::Chunk chunk);
  /// Where the gradient of the logits goes: over them, as a rule in the head's dtype.
  kernels::Rows gradient_rows() { return rows_of(gradient_, true); }

  /// In place of logits() and row_loss(), for a problem that fits_exponentials().
  void exp_epilogue_loss(const kernels::RowLoss& args);

 private:
  friend class HeadGradients;

  Side head_;
  Tensor weight_;  // the rows that count
  Tensor hidden_, logits_, gradient_;
  Tensor row_factors_;  // if defined, each row of gradient_ is short of this factor, and hidden_
                        // has it
};

/// Whether the Hopper product with the exponential epilogue can serve.
bool fits_exponentials(const Problem& problem);

/// Turns each chunk's gradient of logits into the head's own gradients.
class HeadGradients {
 public:
  struct Plan {
    Index counted;
    kernels::Chunk skipped;
    double factor;   // for all three gradients
    bool exact_sum;  // never sum the weight's gradient in 16 bits
  };

  HeadGradients(const HeadChunks& head, Wanted wanted, Plan plan);

  void add(kernels::Chunk chunk);
  /// Of hidden, weight and bias.
  std::array<Tensor, 3> totals() const { return {hidden_, weight_, bias_}; }

 private:
  /// `whole` is in the head's dtype. A remainder is what an earlier one of this chunk lost to
  /// rounding.
  void add_products(const Tensor& whole, bool first_chunk, bool remainder);

  const HeadChunks& head_;
  double factor_;
  Tensor hidden_, weight_, bias_;
  Tensor chunk_hidden_, ones_;
};

}  // namespace fusel::losses
