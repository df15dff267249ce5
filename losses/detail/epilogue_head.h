#pragma once

#include <fusel/losses/detail/head.h>
#include <fusel/losses/kernels/head_gemm.h>

namespace fusel::losses {

/// A head that goes through our Hopper GEMM, with the memory for what its epilogue stores of a
/// chunk.
class EpilogueHead {
 public:
  enum Role : std::uint8_t { student, teacher };

  EpilogueHead(Pass& pass, Role role);

  /// Gathers a chunk's hidden states, and describes their GEMM.
  const kernels::HeadGemm& operator()(kernels::Chunk chunk);

  HeadChunk head;
  Tensor out, row_factors;     // Each is undefined if the pass has no use for it.
  kernels::RedoCheck check{};  // Only a teacher has this.

 private:
  template <class T>
  T* allocate(Index columns);

  kernels::HeadGemm gemm_{};
  std::vector<Tensor> memory_;
};

}  // namespace fusel::losses
