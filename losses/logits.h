#pragma once

#include <fusel/losses/losses.h>

namespace fusel {

/// All the logits that a Head stands for, [..., V], in f32, or f64 for an f64 head. They have a
/// history, and are the very numbers that a loss on the Head works with.
Tensor logits(const Head& head);

}  // namespace fusel
