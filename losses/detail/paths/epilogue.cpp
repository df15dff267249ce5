// The two paths on Hopper whose GEMM is our own. kernels/head_gemm.h has the details.
//
// Path::exp_epilogue is for labels, top-k teachers and log_probs(). No kernel reads or writes a
// whole row between the GEMMs. For each chunk of C counted rows:
//
//   E = exp((Z - origin) / T)            [C, V] in bf16, from the GEMM's epilogue
//   loss, r = solve(row sums of E)       r is one factor for each row, so that dZ = diag(r) · E
//   dX = diag(r) · (E · W),  dW += Eᵀ · (diag(r) · X)
//
// Path::quantized is for two heads, and for the sparse losses whose gradient is no multiple of one
// exponential:
//
//   Q = quantize(Z)             [C, V] in 16 bits for each side, from the GEMM's epilogue
//   loss, dZ = stream(Q)        dZ is written over the student's Q, in bf16
//   dX = dZ · W,  dW += dZᵀ · X
//
// The epilogue has summed the exponentials too. Two heads may prove too close for 16 bits. So each
// chunk is called off if the margins before it are negative: those of the earlier chunks, or for
// the first, those of a small sample of its logits.

#include <fusel/losses/detail/head.h>
#include <fusel/losses/kernels/head_gemm.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/reduce.h>

namespace fusel::losses {
namespace {

/// A head that goes through our Hopper GEMM, with the memory for what its epilogue stores of a
/// chunk.
class EpilogueHead {
 public:
  enum Role : std::uint8_t { student, teacher };

  EpilogueHead(Pass& pass, Role role)
      : head(role == student ? pass.problem.student : pass.problem.teacher, pass) {
    constexpr Index tile = kernels::HeadGemm::tile_columns;
    const Problem& p = pass.problem;
    const kernels::Objective& o = p.objective;
    const bool quantized = pass.plan.path == Path::quantized, full = pass.args.has_full_teacher();
    const Index tiles = kernels::ceil_div(p.vocab, tile);
    if (role == teacher) {
      out = workspace(pass.plan.chunk_rows, p.vocab, DType::bf16, p.device, tile);
    } else if (full || p.wanted.any()) {
      out = room_for_gradient(pass);
    }
    if (!quantized) row_factors = empty({pass.plan.chunk_rows}, DType::f32, p.device);
    gemm_ = {.rows = 0,
             .vocab = static_cast<int>(p.vocab),
             .hidden_size = static_cast<int>(head.weight.size(1)),
             .tiles = static_cast<int>(tiles),
             .hidden = rows_of(head.hidden, true),
             .weight = rows_of(head.weight),
             .scale = static_cast<float>(head.side.scale),
             .softcap = static_cast<float>(head.side.softcap),
             .inv_temperature = static_cast<float>(p.uses_temperature() ? o.inv_temperature : 1),
             .out = rows_of(out, true),
             .row_factors = data_of<float>(row_factors)};
    if (head.side.bias.defined()) {
      const Tensor& bias = memory_.emplace_back(zeros({tiles * tile}, DType::f32, p.device));
      narrow(bias, 0, 0, p.vocab).copy_(narrow(head.side.bias, 0, 0, p.vocab));
      gemm_.bias = data_of<float>(bias);
    }
    if (!full) {
      const int slots = pass.args.top_k.k + 1;
      gemm_.lists = {slots, allocate<int>(tiles), allocate<int>(slots), allocate<float>(slots)};
    }

    const auto field_if = [&](bool needed) { return needed ? allocate<float>(tiles) : nullptr; };
    const bool peaks = o.metrics || pass.args.log_probs.values, is_student = role == student;
    const bool at_1 = is_student && p.has_two_temperatures(),
               smoothing = is_student && o.smoothing > 0;
    float* origin = field_if(true);
    gemm_.sums = {
        .origin = origin,
        .sum{field_if(true), field_if(at_1)},
        .moment{field_if(is_student && (peaks || p.entropy_gradient)), field_if(at_1 && peaks)},
        .max = quantized ? origin : field_if(peaks),
        .argmax = field_if(peaks),
        .finite_columns = field_if(smoothing),
        .depth = field_if(smoothing),
        .quantizer = field_if(quantized)};
  }

  /// Gathers a chunk's hidden states, and describes their GEMM.
  const kernels::HeadGemm& operator()(kernels::Chunk chunk, const Tensor& earlier_margin = {}) {
    head.gather(chunk);
    gemm_.rows = static_cast<int>(chunk.count);
    gemm_.earlier_margin = data_of<double>(earlier_margin);
    return gemm_;
  }

  /// The same over only the first few columns.
  kernels::HeadGemm sample(kernels::Chunk chunk) {
    kernels::HeadGemm part = (*this)(chunk);
    part.tiles = std::min(part.tiles, 16);
    part.vocab = std::min(part.vocab, part.tiles * kernels::HeadGemm::tile_columns);
    return part;
  }

  HeadChunk head;
  Tensor out, row_factors;  // Each is undefined if the pass has no use for it.

 private:
  template <class T>
  T* allocate(Index columns) {
    const Tensor& like = head.hidden;
    memory_.push_back(empty({like.size(0), columns}, dtype_of<T>(), like.device()));
    return data_of<T>(memory_.back());
  }

  kernels::HeadGemm gemm_{};
  Tensors memory_;
};

/// The sum of the first rows' margins.
struct Margin {
  Margin(const Tensor& margins, Index rows)
      : total(sum(narrow(margins, 0, 0, rows))), ready(current_stream(margins.device())) {}

  /// It is read in another stream, so the GPU goes on with what has been queued since.
  bool is_negative() const {
    const Stream aside(total.device());
    aside.wait(ready);
    const StreamGuard guard(aside);
    return total.item<double>() < 0;
  }

  Tensor total;
  Event ready;
};

}  // namespace

bool run_epilogue([[maybe_unused]] Pass& pass) {
  bool too_close = false;
  if constexpr (runtime::built_for_hopper) {
    const Problem& p = pass.problem;
    const Stream stream = current_stream(p.device);
    pass.args.student.softcap = p.student.softcap;
    EpilogueHead student(pass, EpilogueHead::student);
    std::optional<EpilogueHead> teacher;
    std::optional<Margin> earlier;
    Tensor margins;
    if (p.teacher.is_head()) {
      teacher.emplace(pass, EpilogueHead::teacher);
      margins = empty({pass.order.counted}, DType::f64, p.device);
      const kernels::Chunk rows = pass.args.chunk = pass.order.chunk(0, 128);
      kernels::two_heads_loss(stream, pass.args, student.sample(rows), teacher->sample(rows),
                              data_of<double>(margins));
      earlier.emplace(margins, rows.count);
    }

    std::optional<HeadGradients> gradients;
    if (p.wanted.any()) gradients.emplace(pass, student.head, student.out);
    pass.each_chunk([&](kernels::Chunk chunk) {
      if (too_close) return;
      pass.args.chunk = chunk;
      if (teacher) {
        kernels::two_heads_loss(stream, pass.args, student(chunk, earlier->total),
                                (*teacher)(chunk, earlier->total),
                                data_of<double>(margins) + chunk.first);
        too_close = earlier->is_negative();
        if (too_close) return;
        earlier.emplace(margins, chunk.first + chunk.count);
      } else {
        kernels::sparse_head_loss(stream, pass.args, student(chunk));
      }
      if (gradients) gradients->add(chunk, student.row_factors);
    });
    too_close = too_close || (earlier && earlier->is_negative());
  }
  return !too_close;
}

}  // namespace fusel::losses
