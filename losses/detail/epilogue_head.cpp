#include <fusel/losses/detail/epilogue_head.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/views.h>

namespace fusel::losses {

template <class T>
T* EpilogueHead::allocate(Index columns) {
  const Tensor& like = head.hidden;
  memory_.push_back(empty({like.size(0), columns}, dtype_of<T>(), like.device()));
  return static_cast<T*>(memory_.back().data_ptr());
}

EpilogueHead::EpilogueHead(Pass& pass, Role role)
    : head(role == student ? pass.problem.student : pass.problem.teacher, pass) {
  constexpr Index tile = kernels::HeadGemm::tile_columns;
  const Problem& p = pass.problem;
  const kernels::Objective& o = p.objective;
  const bool quantized = pass.plan.path == Path::quantized, full = pass.args.has_full_teacher();
  const Index tiles = kernels::ceil_div(p.vocab, tile);
  if (role == teacher) {
    const Index rows = kernels::round_up(pass.plan.chunk_rows, kernels::RedoCheck::parts);
    out = workspace(rows, p.vocab, DType::bf16, p.device, tile);
    check = {allocate<double>(1), allocate<int>(1)};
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
           .row_factors = static_cast<float*>(span(row_factors).data)};
  if (head.side.bias.defined()) {
    const Tensor& bias = memory_.emplace_back(zeros({tiles * tile}, DType::f32, p.device));
    narrow(bias, 0, 0, p.vocab).copy_(narrow(head.side.bias, 0, 0, p.vocab));
    gemm_.bias = static_cast<const float*>(bias.data_ptr());
  }
  if (!full) {
    const int slots = pass.args.top_k.k + 1;
    gemm_.lists = {slots, allocate<int>(tiles), allocate<int>(slots), allocate<float>(slots)};
  }

  const auto field_if = [&](bool needed) { return needed ? allocate<float>(tiles) : nullptr; };
  const bool peaks = o.metrics || pass.args.log_probs.values, own = role == student;
  const bool at_1 = own && p.has_two_temperatures(), smoothing = own && o.smoothing > 0;
  float* origin = field_if(true);
  gemm_.sums = {.origin = origin,
                .sum{field_if(true), field_if(at_1)},
                .moment{field_if(own && (peaks || p.entropy_gradient)), field_if(at_1 && peaks)},
                .max = quantized ? origin : field_if(peaks),
                .argmax = field_if(peaks),
                .finite_columns = field_if(smoothing),
                .depth = field_if(smoothing),
                .quantizer = field_if(quantized)};
}

const kernels::HeadGemm& EpilogueHead::operator()(kernels::Chunk chunk) {
  head.gather(chunk);
  gemm_.rows = static_cast<int>(chunk.count);
  return gemm_;
}

}  // namespace fusel::losses
