#include <fusel/losses/detail/plan.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>

#include <algorithm>
#include <array>

namespace fusel::losses {
namespace {

using kernels::ceil_div;
using kernels::round_up;

/// What a call may ask for beyond plain cross-entropy on logits. A specialised path lists those
/// that it implements, so a new one sends calls to the general paths until a path claims it.
enum Feature : std::uint16_t {
  student_head = 1 << 0,
  bias = 1 << 1,
  softcap = 1 << 2,
  negative_scale = 1 << 3,
  top_k_teacher = 1 << 4,
  full_teacher = 1 << 5,  // The teacher has a value for every column.
  teacher_head = 1 << 6,
  two_temperatures = 1 << 7,
  smoothing = 1 << 8,
  z_loss = 1 << 9,
  metrics = 1 << 10,
  log_probs = 1 << 11,
};

constexpr unsigned exp_epilogue_features = student_head | top_k_teacher | z_loss;

unsigned features_of(const Problem& p) {
  // These bindings stop compiling when a field is added, which leads its author here.
  const auto& [divergence, tail, beta, inv_temperature, soft_weight, hard_weight, label_smoothing,
               z_weight, wants_metrics, takes_any_mass, least_tail] = p.objective;
  const auto& [values, weight, head_bias, scale, cap] = p.student;
  const auto when = [](bool asked, Feature feature) { return asked ? unsigned{feature} : 0U; };
  const bool soft = p.target != Target::none && p.target != Target::ids;
  return when(weight.defined(), student_head) | when(head_bias.defined(), bias) |
         when(cap != 0, softcap) | when(scale < 0, negative_scale) |
         when(p.target == Target::top_k, top_k_teacher) |
         when(soft && p.target != Target::top_k, full_teacher) |
         when(p.teacher.is_head(), teacher_head) |
         when(soft && hard_weight != 0 && inv_temperature != 1, two_temperatures) |
         when(label_smoothing != 0, smoothing) | when(z_weight != 0, z_loss) |
         when(wants_metrics, metrics) | when(p.target == Target::ids, log_probs);
}

/// TMA needs contiguous rows that start on 16-byte boundaries, and our GEMM is for bf16.
bool suits_tma(const Tensor& weight) {
  return weight.dtype() == DType::bf16 && weight.size(1) > 0 && weight.stride(1) == 1 &&
         weight.stride(0) >= weight.size(1) && weight.stride(0) % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(weight.data_ptr()) % 16 == 0;
}

Path choose_path(const Problem& p, Capabilities device, Index counted) {
  if (!p.student.is_head()) return p.teacher.is_head() ? Path::chunked : Path::logits;
  // Fewer rows would leave most of the GEMM's tile idle.
  const bool fills_a_tile = std::min(counted, p.chunk_rows.value_or(counted)) >= 128;
  const bool supported = (features_of(p) & ~exp_epilogue_features) == 0;
  return device.hopper && supported && fills_a_tile && suits_tma(p.student.weight)
             ? Path::exp_epilogue
             : Path::chunked;
}

/// A gradient that is formed before its upstream is known cannot serve in three cases. Each row may
/// have its own upstream; f16 would underflow before the loss scale arrives; and bf16 logits would
/// be rounded twice, which takes many rows to average out.
bool needs_upstream_first(const Problem& p) {
  const DType dtype = p.student.values.dtype();
  return p.reduction == Reduction::none || dtype == DType::f16 ||
         (dtype == DType::bf16 && !p.student.is_head() && p.rows < 128);
}

/// Logits are overwritten only whole, and only if the teacher is no view of them.
bool may_overwrite(const Problem& p) {
  const Tensor& logits = p.student.values;
  if (!p.overwrite_logits || !p.wanted.values || p.student.is_head() || !spans_storage(logits))
    return false;
  const std::array others{&p.teacher.values, &p.teacher.weight, &p.teacher.bias, &p.tail_logprob};
  return std::ranges::none_of(others, [&](const Tensor* x) {
    return x->defined() && impl(*x).storage == impl(logits).storage;
  });
}

/// Each chunk reads and writes the whole weight gradient, so on a GPU fewer than about 1024 rows
/// leave that GEMM bound by memory. Exponentials take half the room of f32 logits, and so get twice
/// the rows. The chunks are then evened out, in whole tiles of the GEMM.
Index choose_chunk_rows(const Problem& p, Capabilities device, Path path, Index counted) {
  if (p.chunk_rows || counted == 0) return std::min(p.chunk_rows.value_or(0), counted);
  const bool narrow = path == Path::exp_epilogue;
  const Index usual = narrow ? 2048 : device.gpu ? 1024 : 256, tile = narrow ? 256 : 128;
  const Index most = std::clamp((usual << 18) / p.vocab / tile * tile, tile, usual);
  return std::min(round_up(ceil_div(counted, ceil_div(counted, most)), tile), counted);
}

}  // namespace

Capabilities capabilities_of(Device device) {
  return {.gpu = device.is_cuda(), .hopper = runtime::hopper_kernels(device)};
}

Plan choose_plan(const Problem& p, Capabilities device, Index counted) {
  Plan plan{.path = choose_path(p, device, counted),
            .recompute = needs_upstream_first(p),
            .in_place = may_overwrite(p)};
  if (plan.path == Path::logits) return plan;
  plan.chunk_rows = choose_chunk_rows(p, device, plan.path, counted);
  if (!p.student.is_head()) return plan;
  // The roundings of a few rows' gradients do not average out.
  plan.split_gradient = counted < 32;
  // A sum of 8 chunks in bf16 is off by about 4e-3, and more would pass the promised 5e-3. With an
  // upstream for each row the chunks may differ in size by any factor, so even two are too many.
  plan.wide_weight_gradient = counted > (plan.recompute ? 1 : 8) * plan.chunk_rows;
  return plan;
}

std::string to_string(Path path) {
  switch (path) {
    case Path::logits: return "logits";
    case Path::chunked: return "chunked";
    case Path::exp_epilogue: return "exp_epilogue";
  }
  fail("there is no path {}", static_cast<int>(path));
}

std::string to_string(const Plan& plan) {
  return fmt::format(
      "path={} chunk_rows={} recompute={} in_place={} split_gradient={} wide_weight_gradient={}",
      to_string(plan.path), plan.chunk_rows, plan.recompute, plan.in_place, plan.split_gradient,
      plan.wide_weight_gradient);
}

}  // namespace fusel::losses
