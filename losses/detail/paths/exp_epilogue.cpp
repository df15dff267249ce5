// Path::exp_epilogue, for labels and top-k teachers on Hopper. For each chunk of C counted rows:
//
//   E = exp(scale · X · Wᵀ - offset)     [C, V] in bf16, from the epilogue of our own GEMM
//   loss, r = solve(row sums of E)       r is one factor for each row, so that dZ = diag(r) · E
//   dX = diag(r) · (E · W),  dW += Eᵀ · (diag(r) · X)
//
// No kernel reads or writes a whole row between the GEMMs. kernels/exp_epilogue.h has the details.

#include <fusel/losses/detail/head.h>
#include <fusel/losses/kernels/exp_epilogue.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/tensor/backend/runtime.h>

namespace fusel::losses {

void run_exp_epilogue([[maybe_unused]] Pass& pass) {
  if constexpr (runtime::built_with_cuda) {
    using kernels::ExpEpilogue;
    const Problem& p = pass.problem;
    HeadChunk head(p.student, pass);
    Tensor exponentials, row_factors;
    std::optional<HeadGradients> gradients;
    if (p.wanted.any()) {
      const Index rows = pass.plan.chunk_rows;
      exponentials = workspace(rows, p.vocab, DType::bf16, p.device, ExpEpilogue::tile_columns);
      row_factors = empty({rows}, DType::f32, p.device);
      gradients.emplace(pass, head, exponentials);
    }
    pass.each_chunk([&](kernels::Chunk chunk) {
      head.gather(chunk);
      pass.args.chunk = chunk;
      const Storage scratch(ExpEpilogue::scratch_bytes(chunk.count, p.vocab, pass.args.top_k.k),
                            p.device);
      kernels::exp_epilogue_loss(current_stream(p.device), pass.args,
                                 {.rows = chunk.count,
                                  .vocab = p.vocab,
                                  .hidden_size = head.weight.size(1),
                                  .hidden = rows_of(head.hidden, true),
                                  .weight = rows_of(head.weight),
                                  .out = rows_of(exponentials, true),
                                  .row_factors = static_cast<float*>(span(row_factors).data),
                                  .scale = static_cast<float>(p.student.scale),
                                  .scratch = scratch.data});
      if (gradients) gradients->add(chunk, row_factors);
    });
  }
}

}  // namespace fusel::losses
