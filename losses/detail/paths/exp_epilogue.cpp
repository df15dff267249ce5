// Path::exp_epilogue, for labels, top-k teachers and log_probs() on Hopper. For each chunk of C
// counted rows:
//
//   E = exp((Z - origin) / T)            [C, V] in bf16, from the epilogue of our own GEMM
//   loss, r = solve(row sums of E)       r is one factor for each row, so that dZ = diag(r) · E
//   dX = diag(r) · (E · W),  dW += Eᵀ · (diag(r) · X)
//
// No kernel reads or writes a whole row between the GEMMs. kernels/head_gemm.h has the details.

#include <fusel/losses/detail/epilogue_head.h>
#include <fusel/tensor/backend/runtime.h>

namespace fusel::losses {

void run_exp_epilogue([[maybe_unused]] Pass& pass) {
  if constexpr (runtime::built_with_cuda) {
    const Problem& p = pass.problem;
    EpilogueHead student(pass, EpilogueHead::student);
    std::optional<HeadGradients> gradients;
    if (p.wanted.any()) gradients.emplace(pass, student.head, student.out);
    pass.args.student.softcap = p.student.softcap;
    pass.each_chunk([&](kernels::Chunk chunk) {
      pass.args.chunk = chunk;
      kernels::sparse_head_loss(current_stream(p.device), pass.args, student(chunk));
      if (gradients) gradients->add(chunk, student.row_factors);
    });
  }
}

}  // namespace fusel::losses
