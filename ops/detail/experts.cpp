// The tokens are sorted by expert on the device, so the host never waits. Both GEMMs then take a
// weight for each block of rows.

#include <fusel/ops/detail/projection.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/activations.h>
#include <fusel/ops/kernels/embedding.h>
#include <fusel/ops/kernels/experts.h>
#include <fusel/ops/linear.h>

namespace fusel {
namespace {

struct Routing {
  Int experts, block;
  Tensor rows, blocks;  // as in PlaceChoices
};

Routing route(const Tensor& chosen, Int experts) {
  const Device device = chosen.device();
  const Int choices = chosen.numel(), block = device.is_cuda() ? kernels::GluGemm::block : 1,
            most = (choices + std::min(choices, experts) * (block - 1)) / block;
  const Routing found{experts, block, empty_like(chosen), zeros({1 + most}, DType::i32, device)};
  const Tensor counts = zeros({experts}, DType::i32, device);
  const kernels::CountChoices count{data_of<Int>(chosen), data_of<int>(counts),
                                    data_of<Int>(found.rows)};
  launch(device, {1, choices, DType::f32}, count);
  launch(device, {1, choices, DType::f32},
         kernels::PlaceChoices{count, static_cast<int>(experts), static_cast<int>(block),
                               data_of<int>(found.blocks)});
  return found;
}

/// A row that no choice takes holds anything, and nobody reads its result.
Tensor spread(const Tensor& x, const Routing& r) {
  Tensor y = empty({(r.blocks.numel() - 1) * r.block, x.size(-1)}, x.dtype(), x.device());
  launch(
      x.device(), lane_grid(x, x.dim() - 1),
      kernels::SpreadTokens{span(x), span(y), data_of<Int>(r.rows), r.rows.size(-1), x.size(-1)});
  return y;
}

/// The `number`-th run of so many rows. Bytes in FP8 move four at a time, as integers.
Tensor copy_of_part(const Tensor& all, Int rows, const Tensor& number) {
  Tensor part = empty(all.shape().with(0, rows), all.dtype(), all.device());
  const bool bytes = all.dtype() == DType::boolean;
  const DType dtype = bytes ? DType::i32 : all.dtype();
  const Int size = part.numel() / (bytes ? 4 : 1);
  launch(all.device(), {1, size, bytes ? DType::i64 : compute_dtype(dtype)},
         kernels::LookUp{span(number),
                         {all.data_ptr(), dtype},
                         {part.data_ptr(), dtype},
                         all.size(0) / rows,
                         size,
                         size,
                         {}});
  return part;
}

/// x · Wᵀ, with the W of each row's expert. The CPU takes all of an expert's rows at once. A GPU
/// takes a block at a time and copies its weight, as the host does not know which that is.
Tensor block_by_block(const Tensor& x, const StackedWeights& weights, const Routing& r) {
  const Tensor ids = narrow(r.blocks, 0, 1, r.blocks.numel() - 1),
               y = empty({x.size(0), weights.values.size(0) / r.experts}, x.dtype(), x.device());
  const int* known = x.device().is_cpu() ? data_of<int>(ids) : nullptr;
  for (Int first = 0, end = 1; first < ids.numel(); first = end++) {
    while (known != nullptr && end < ids.numel() && known[end] == known[first]) ++end;
    const auto own = [&](const Tensor& all) {
      return known != nullptr ? narrow(all, 0, known[first] * y.size(1), y.size(1))
                              : copy_of_part(all, y.size(1), select(ids, 0, first));
    };
    const auto rows = [&](const Tensor& all) {
      return narrow(all, 0, first * r.block, (end - first) * r.block);
    };
    rows(y).copy_(
        weights.scales.defined()
            ? project({rows(x)}, Fp8Rows{own(weights.values), own(weights.scales)}, {}, {}, 1)
            : linear(rows(x), own(weights.values)));
  }
  return y;
}

/// The same, and with `gated` the SwiGLU of that. On Hopper it is one GEMM.
Tensor grouped_linear(const Tensor& x, const StackedWeights& weights, const Routing& r,
                      bool gated) {
  const Int size = weights.values.size(0) / r.experts / 2;
  if (!runtime::hopper_kernels(x.device()) || x.dtype() != DType::bf16 || x.size(1) % 16 != 0 ||
      weights.values.size(0) / r.experts % 16 != 0) {
    const Tensor y = block_by_block(x, weights, r);
    return gated ? swiglu(y) : y;
  }
  const bool fp8 = weights.scales.defined();
  const Fp8Rows input = fp8 ? quantize_rows({x}) : Fp8Rows{x, {}};
  Tensor y = empty({x.size(0), gated ? size : 2 * size}, x.dtype(), x.device());
  if constexpr (runtime::built_for_hopper) {
    kernels::glu_gemm(current_stream(x.device()),
                      {.x = span(input.bytes),
                       .gate = span(weights.values),
                       .up = span(weights.values).at(size * x.size(1)),
                       .both = span(gated ? Tensor{} : y),
                       .out = span(gated ? y : Tensor{}),
                       .rows = x.size(0),
                       .hidden_size = x.size(1),
                       .size = size,
                       .experts = r.experts,
                       .blocks = data_of<int>(r.blocks),
                       .row_scales = data_of<float>(input.scales),
                       .weight_scales = data_of<float>(weights.scales)});
  }
  return y;
}

}  // namespace

Tensor add_experts(const Tensor& addend, const Tensor& x, const Tensor& chosen,
                   const Tensor& weights, const StackedWeights& gate_up,
                   const StackedWeights& down) {
  if (needs_grad(x)) fail("a mixture of experts has no gradients");
  const Int width = x.size(-1);
  const Routing r = route(packed(chosen), down.values.size(0) / width);
  const Tensor results = grouped_linear(grouped_linear(spread(packed(x), r), gate_up, r, true),
                                        down, r, false),
               before = packed(addend), factors = packed(weights);
  Tensor y = empty_like(before);
  launch(y.device(), lane_grid(y, y.dim() - 1),
         kernels::MixChoices{span(before), span(results), span(factors), span(y),
                             data_of<Int>(r.rows), chosen.size(-1), width});
  return y;
}

}  // namespace fusel
