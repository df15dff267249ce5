#include "ranks.h"

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/factories.h>

#include <algorithm>

namespace distill {

void Ranks::attempt(const std::function<void()>& work) const {
  if (size() == 1) return work();
  try {
    if (!error_) work();
  } catch (const std::exception& error) {
    error_ = error.what();
  }
}

std::vector<double> Ranks::sum(std::vector<double> numbers) const {
  if (size() == 1) return numbers;
  // Each rank's flag follows the numbers, so that an error costs no collective of its own.
  const auto count = std::ssize(numbers);
  numbers.resize(count + size());
  numbers[count + rank()] = error_ ? 1 : 0;
  const fusel::Tensor sums = fusel::from_vector(numbers).to(device());
  numbers = all_reduce(sums).to_vector<double>();
  const auto failed =
      std::find(numbers.begin() + count, numbers.end(), 1) - numbers.begin() - count;
  if (failed == size()) return {numbers.begin(), numbers.begin() + count};

  if (failed == rank() && error_)
    std::fprintf(stderr, "fusel-distill: rank %d: %s\n", rank(), error_->c_str());
  // A launcher kills the other ranks once one has exited, so none may exit before that is printed.
  all_reduce(sums).to_vector<double>();
  throw Reported();
}

void Ranks::on_all(const std::function<void()>& work) const {
  attempt(work);
  sum();
}

void Ranks::on_first(const std::function<void()>& work) const {
  if (is_first()) attempt(work);
  sum();
}

std::int64_t Ranks::from_first(const std::function<std::int64_t()>& work) const {
  double found = 0;
  if (is_first()) attempt([&] { found = static_cast<double>(work()); });
  return static_cast<std::int64_t>(sum({found})[0]);
}

void Ranks::require_same(const std::string& command) const {
  const auto own = static_cast<std::uint32_t>(std::hash<std::string>{}(command));
  const std::int64_t first = from_first([&] { return own; });
  on_all([&] {
    if (own != first)
      fusel::fail(
          "its flags are not those of rank 0; RANK=0 WORLD_SIZE=1 makes a process run alone");
  });
}

}  // namespace distill
