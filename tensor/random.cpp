#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/detail/draws.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/kernels/generate.h>
#include <fusel/tensor/random.h>

#include <atomic>
#include <utility>

namespace fusel {
namespace {

using kernels::Random;

std::atomic<std::uint64_t> position = kernels::scramble(0);
thread_local Draws* noting = nullptr;

Tensor draw(const Shape& shape, DType dtype, Device device, Random kernel) {
  Tensor result = empty(shape, dtype, device);
  kernel.out = {result.data_ptr(), dtype};
  kernel.position = Draws::take(result.numel());
  const DType compute = kernel.law == Random::Law::integer ? DType::i64 : compute_dtype(dtype);
  launch(device, {1, result.numel(), compute}, kernel);
  return result;
}

int significant_bits(const char* op, DType dtype) {
  if (!is_floating(dtype)) fail("{}: dtype must be floating, but is {}", op, dtype);
  return traits_of(dtype).digits;
}

}  // namespace

void Draws::run(const std::function<void()>& work) {
  const std::shared_ptr<void> restore(
      nullptr, [outer = std::exchange(noting, this)](void*) { noting = outer; });
  next_ = 0;
  work();
}

std::uint64_t Draws::take(std::uint64_t count) {
  if (noting == nullptr) return position.fetch_add(count);
  if (noting->next_ == noting->positions_.size())
    noting->positions_.push_back(position.fetch_add(count));
  return noting->positions_[noting->next_++];
}

void manual_seed(std::uint64_t seed) { position = kernels::scramble(seed); }

Tensor get_rng_state() { return from_vector(std::vector{static_cast<Int>(position)}, {}); }

void set_rng_state(const Tensor& state) {
  if (!state.defined() || state.dtype() != DType::i64 || state.numel() != 1)
    fail("set_rng_state: the state must be one i64, from get_rng_state()");
  position = state.item<Int>();
}

Tensor rand(const Shape& shape, DType dtype, Device device) {
  // More bits than the dtype holds could round up to 1.
  return draw(shape, dtype, device,
              {.law = Random::Law::uniform, .bits = significant_bits("rand", dtype)});
}

Tensor randn(const Shape& shape, DType dtype, Device device) {
  significant_bits("randn", dtype);
  return draw(shape, dtype, device, {.law = Random::Law::normal});
}

Tensor randint(Int low, Int high, const Shape& shape, DType dtype, Device device) {
  if (low >= high) fail("randint: the range [{}, {}) is empty", low, high);
  const auto range = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
  return draw(shape, dtype, device, {.law = Random::Law::integer, .low = low, .range = range});
}

}  // namespace fusel
