#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/kernels/embedding.h>

#include <span>

namespace fusel {
namespace {

void sort(Device device, const kernels::SortIds& args) {
  if constexpr (runtime::built_with_cuda) {
    if (device.is_cuda()) return kernels::sort_on_gpu(current_stream(device), args);
  }
  const std::span order(args.sorted_places, args.count);
  const auto id_at = [&](Int place) { return args.ids[place]; };
  std::copy_n(args.places, args.count, order.begin());
  std::ranges::stable_sort(order, {}, id_at);
  std::ranges::transform(order, args.sorted_ids, id_at);
}

/// Touches only the rows of `sum` that were looked up.
void add_rows(const Tensor& sum, const Tensor& ids, const Tensor& upstream, Int frozen) {
  const Device device = sum.device();
  const kernels::Grid grid{ids.numel(), sum.size(1), compute_dtype(sum.dtype())};
  if (grid.rows == 0) return;
  const Tensor wide = ids.to(DType::i64), places = arange(grid.rows, DType::i64, device);
  const Tensor sorted_ids = empty_like(places), sorted_places = empty_like(places);
  sort(device, {data_of<Int>(wide), data_of<Int>(places), data_of<Int>(sorted_ids),
                data_of<Int>(sorted_places), grid.rows});
  const Tensor g = packed(upstream), pieces = empty({grid.rows, grid.cols}, grid.compute, device);
  for (const bool second : {false, true}) {
    launch(device, grid,
           kernels::SumRuns{.ids = data_of<Int>(sorted_ids),
                            .places = data_of<Int>(sorted_places),
                            .upstream = span(g),
                            .pieces = span(pieces),
                            .sum = span(sum),
                            .count = grid.rows,
                            .width = grid.cols,
                            .table_rows = sum.size(0),
                            .piece = device.is_cuda() ? 32 : grid.rows,
                            .frozen = frozen,
                            .second = second});
  }
}

}  // namespace

Tensor embedding(const Tensor& weight, const Tensor& ids, std::optional<Int> padding_idx) {
  const char* op = "embedding";
  require_integer(op, ids, "ids");
  require_same_device(op, weight, "weight", ids, "ids");
  if (weight.dim() != 2) fail("embedding: weight must be [count, width], not {}", weight.shape());
  const Int rows = weight.size(0), width = weight.size(1);
  if (padding_idx && (*padding_idx < -rows || *padding_idx >= rows))
    fail("embedding: padding_idx is {}, but there are {} rows", *padding_idx, rows);

  const Tensor index = packed(ids),
               y = empty(ids.shape().appending(width), weight.dtype(), ids.device());
  launch(y.device(), {ids.numel(), width, compute_dtype(y.dtype())},
         kernels::LookUp{
             .ids = span(index),
             .table = span(weight).at(0, weight.stride(1)),
             .out = span(y),
             .table_rows = rows,
             .table_stride = weight.stride(0),
             .width = width,
             .fault = kernels::error_flag(y.device(), op, "index {:.0f} is outside [0, {})")});
  const Int frozen = padding_idx ? (*padding_idx + rows) % rows : -1;
  return record(op, y, {.inputs = {weight}, .saved = {index}}, [=](const Backward& pass) {
    const auto add = [&](const Tensor& sum) {
      add_rows(sum, pass.saved(0), pass.grad(), frozen);
      return true;
    };
    if (pass.add_in_place(0, add)) return Grads(1);
    const Tensor sum = zeros({rows, width}, pass.grad().dtype(), pass.grad().device());
    add(sum);
    return Grads{sum};
  });
}

}  // namespace fusel
