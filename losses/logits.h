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

/// A divergence of your own, in place of distill()'s. f gets both sides' logits of some rows that
/// count, divided by the temperature, and gives a value for each. Those are weighted and reduced.
/// The teacher gets no gradient. Of the options, those of the hard term, `divergence`, `beta`,
/// `soft_weight`, `method` and `metrics` are refused.
Tensor map_logits(const Head& student, const Head& teacher,
                  std::function<Tensor(const Tensor& student, const Tensor& teacher)> f,
                  const LossOptions& options = {});

}  // namespace fusel
