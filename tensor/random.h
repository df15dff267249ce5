#pragma once
// One counter-based generator serves the process, so a seed gives the same numbers on every device
// (to rounding) and with any number of threads.

#include <fusel/tensor/tensor.h>

namespace fusel {

/// Restarts the generator. A program that never calls this starts from seed 0.
void manual_seed(std::uint64_t seed);
/// The generator's state, as one i64 on the CPU, which can be saved beside a model.
Tensor get_rng_state();
void set_rng_state(const Tensor& state);

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, DType dtype = DType::f32, Device device = {});
/// Normal, with mean 0 and deviation 1.
Tensor randn(const Shape& shape, DType dtype = DType::f32, Device device = {});
/// Uniform integers in [low, high).
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, DType dtype = DType::i64,
               Device device = {});

}  // namespace fusel
