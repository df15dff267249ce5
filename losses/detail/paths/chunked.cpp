// Path::chunked, the general path for heads. For each chunk of C counted rows:
//
//   Z = scale · X · Wᵀ          [C, V] in f32, for each side that is a head
//   loss, dZ = row kernel(Z)    dZ is written over the student's Z, in the head's dtype
//   dX = dZ · W,  dW += dZᵀ · X
//
// The logits are never rounded to 16 bits, which would ruin the gradient of a student that is close
// to its teacher.

#include <fusel/losses/detail/head.h>
#include <fusel/ops/detail/raw.h>

namespace fusel::losses {
namespace {

class ChunkLogits {
 public:
  ChunkLogits(const Side& side, const Pass& pass)
      : head(side, pass),
        logits(workspace(pass.plan.chunk_rows, pass.problem.vocab,
                         compute_dtype(side.weight.dtype()), pass.problem.device)) {}

  /// Computes a chunk's logits, which stand until the next call. The row kernel applies the bias
  /// and the softcap as it reads them.
  kernels::Source operator()(kernels::Chunk chunk) {
    const Tensor hidden = head.gather(chunk);
    in_aligned_parts(head.weight, [&](Index first, Index count) {
      gemm_into(narrow(narrow(logits, 0, 0, chunk.count), 1, first, count), hidden,
                flipped(narrow(head.weight, 0, first, count)), head.side.scale);
    });
    const Tensor& bias = head.side.bias;
    return {.rows = rows_of(logits, true),
            .bias = bias.defined() ? span(bias).at(0, bias.stride(0)) : span(bias),
            .bias_scale = head.side.scale,
            .softcap = head.side.softcap};
  }

  /// The memory of the logits as rows of `dtype`. Each starts where its row of logits does.
  Tensor reinterpreted(DType dtype) const {
    const Shape strides{logits.stride(0) * size_of(logits.dtype()) / size_of(dtype), 1};
    return from_blob(logits.data_ptr(), logits.shape(), dtype, {logits.device(), strides});
  }

  HeadChunk head;
  Tensor logits;
};

}  // namespace

void run_chunked(Pass& pass) {
  const Problem& p = pass.problem;
  std::optional<ChunkLogits> student, teacher;
  std::optional<HeadGradients> gradients;
  if (p.teacher.is_head()) teacher.emplace(p.teacher, pass);
  if (p.student.is_head()) student.emplace(p.student, pass);
  if (student && p.wanted.any()) {
    const DType dtype = pass.plan.split_gradient ? p.compute : p.student.weight.dtype();
    gradients.emplace(
        pass, student->head,
        pass.plan.keeps_chunk ? room_for_gradient(pass) : student->reinterpreted(dtype));
  }
  pass.each_chunk([&](kernels::Chunk chunk) {
    if (teacher) pass.args.teacher = (*teacher)(chunk);
    if (student) pass.args.student = (*student)(chunk);
    pass.row_loss(chunk);
    if (gradients) gradients->add(chunk);
  });
}

}  // namespace fusel::losses
