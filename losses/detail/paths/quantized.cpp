// Path::quantized, on Hopper, for two heads and for the sparse losses whose gradient is no multiple
// of one exponential. For each chunk of C counted rows:
//
//   Q = quantize(Z)             [C, V] in 16 bits for each side, from the epilogue of our own GEMM
//   loss, dZ = stream(Q)        dZ is written over the student's Q, in bf16
//   dX = dZ · W,  dW += dZᵀ · X
//
// The epilogue has summed the exponentials too. kernels/head_gemm.h has the details. Two heads that
// prove too close for 16 bits get their chunk done again, by kernels/cuda/close_heads.cu.

#include <fusel/losses/detail/epilogue_head.h>
#include <fusel/tensor/backend/runtime.h>

namespace fusel::losses {

void run_quantized([[maybe_unused]] Pass& pass) {
  if constexpr (runtime::built_with_cuda) {
    const Problem& p = pass.problem;
    EpilogueHead student(pass, EpilogueHead::student);
    std::optional<EpilogueHead> teacher;
    std::optional<HeadGradients> gradients;
    if (p.teacher.is_head()) teacher.emplace(pass, EpilogueHead::teacher);
    if (p.wanted.any()) gradients.emplace(pass, student.head, student.out);
    pass.args.student.softcap = p.student.softcap;
    const Stream stream = current_stream(p.device);
    pass.each_chunk([&](kernels::Chunk chunk) {
      pass.args.chunk = chunk;
      teacher ? kernels::two_heads_loss(stream, pass.args, student(chunk), (*teacher)(chunk),
                                        teacher->check)
              : kernels::sparse_head_loss(stream, pass.args, student(chunk));
      if (gradients) gradients->add(chunk);
    });
  }
}

}  // namespace fusel::losses
