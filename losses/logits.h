#pragma once

#include <fusel/losses/losses.h>

#include <functional>

namespace fusel {

/// All the logits that a Head stands for, [..., V], in f32, or f64 for an f64 head. They have a
/// history, and are the very numbers that a loss on the Head works with.
Tensor logits(const Head& head);

/// Any loss of your own on a Head, without ever holding all its logits. The leading dimensions are
/// taken as one list of rows. f gets the logits of up to `chunk_rows` of them as [rows, V], in f32
/// or f64, with the number of the first, and gives one value for each. The result has the Head's
/// leading dimensions.
///
/// Backward calls f again, as checkpoint() does, so f should capture by value. Tensors that it
/// captures get their gradients too. Within a checkpoint(), or with retain_graph, backward keeps
/// what f saves for all the chunks.
Tensor map_logits(const Head& head,
                  std::function<Tensor(const Tensor& logits, std::int64_t first_row)> f,
                  std::int64_t chunk_rows);

}  // namespace fusel
