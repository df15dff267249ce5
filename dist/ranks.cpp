#include <fusel/dist/ranks.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <future>

namespace fusel::dist {

void Ranks::attempt(const std::function<void()>& work) const {
  if (size() == 1) return work();
  try {
    if (!*error_) work();
  } catch (const std::exception&) {
    *error_ = std::current_exception();
  }
}

std::vector<double> Ranks::sum(std::vector<double> numbers) const {
  if (size() == 1) return numbers;
  // Each rank's flag follows the numbers, so that an error costs no collective of its own.
  const auto count = std::ssize(numbers);
  numbers.resize(count + size());
  std::string message;
  try {
    if (*error_) std::rethrow_exception(std::exchange(*error_, {}));
  } catch (const std::exception& error) {
    message = error.what();
    numbers[count + rank()] = dynamic_cast<const FileChanged*>(&error) != nullptr ? 2 : 1;
  }
  const Tensor sums = from_vector(numbers).to(device());
  numbers = all_reduce(sums).to_vector<double>();
  const auto flags = numbers.begin() + count;
  const auto failed = std::find_if(flags, numbers.end(), [](double flag) { return flag > 0; });
  if (failed == numbers.end()) return {numbers.begin(), flags};

  if (failed - flags == rank())
    std::fprintf(stderr, "%s: rank %d: %s\n", program_invocation_short_name, rank(),
                 message.c_str());
  // A launcher kills the other ranks once one has exited, so none may exit before that is printed.
  all_reduce(sums).to_vector<double>();
  throw RankFailed(fmt::format("rank {} has failed", failed - flags), *failed == 2);
}

void Ranks::on_all(const std::function<void()>& work) const {
  if (size() == 1) return work();
  std::promise<void> done;
  auto heartbeat = std::async(std::launch::async, [this, is_done = done.get_future()] {
    const auto period = std::min(timeout() / 4, std::chrono::duration<double>(1));
    for (Int busy = 1; busy > 0;) {
      busy = is_done.wait_for(period) == std::future_status::ready ? 0 : 1;
      busy = all_reduce(from_vector(std::vector{busy}).to(device())).item<Int>();
    }
  });
  attempt(work);
  done.set_value();
  heartbeat.get();
  sum();
}

void Ranks::on_first(const std::function<void()>& work) const {
  on_all([&] {
    if (is_first()) work();
  });
}

Int Ranks::from_first(const std::function<Int()>& work) const {
  double found = 0;
  on_first([&] { found = static_cast<double>(work()); });
  return static_cast<Int>(sum({found})[0]);
}

void Ranks::require_same(const std::function<std::string()>& describe,
                         const char* complaint) const {
  if (size() == 1) return;
  Int own = 0;  // It travels as a double, which holds 32 bits exactly.
  on_all([&] { own = static_cast<std::uint32_t>(std::hash<std::string>{}(describe())); });
  const Int first = from_first([&] { return own; });
  on_all([&] {
    if (own != first) fail("{}", complaint);
  });
}

}  // namespace fusel::dist
