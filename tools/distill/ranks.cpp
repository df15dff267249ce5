#include "ranks.h"

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <future>
#include <thread>

namespace distill {
namespace {

void print_error_of(int rank, const char* error) {
  std::fprintf(stderr, "fusel-distill: rank %d: %s\n", rank, error);
}

}  // namespace

void Ranks::attempt(const std::function<void()>& work) const {
  if (size() == 1) return work();
  try {
    if (!error_) work();
  } catch (const std::exception& error) {
    error_ = error.what();
    file_changed_ = dynamic_cast<const fusel::FileChanged*>(&error) != nullptr;
  }
}

std::vector<double> Ranks::sum(std::vector<double> numbers) const {
  if (size() == 1) return numbers;
  // Each rank's flag follows the numbers, so that an error costs no collective of its own.
  const auto count = std::ssize(numbers);
  numbers.resize(count + size());
  numbers[count + rank()] = !error_ ? 0 : file_changed_ ? 2 : 1;
  const fusel::Tensor sums = fusel::from_vector(numbers).to(device());
  numbers = all_reduce(sums).to_vector<double>();
  const auto flags = numbers.begin() + count;
  const auto failed = std::find_if(flags, numbers.end(), [](double flag) { return flag > 0; });
  if (failed == numbers.end()) return {numbers.begin(), flags};

  if (failed - flags == rank() && error_) print_error_of(rank(), error_->c_str());
  error_.reset();
  // A launcher kills the other ranks once one has exited, so none may exit before that is printed.
  all_reduce(sums).to_vector<double>();
  throw Reported{*failed == 2};
}

void Ranks::on_all(const std::function<void()>& work) const {
  if (size() == 1) return work();
  std::promise<void> done;
  auto heartbeat = std::async(std::launch::async, [this, is_done = done.get_future()] {
    const auto period = std::min(timeout_ / 4, std::chrono::duration<double>(1));
    for (std::int64_t busy = 1; busy > 0;) {
      busy = is_done.wait_for(period) == std::future_status::ready ? 0 : 1;
      busy = all_reduce(fusel::from_vector(std::vector{busy}).to(device())).item<std::int64_t>();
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

std::int64_t Ranks::from_first(const std::function<std::int64_t()>& work) const {
  double found = 0;
  on_first([&] { found = static_cast<double>(work()); });
  return static_cast<std::int64_t>(sum({found})[0]);
}

void Ranks::require_same(const std::function<std::string()>& describe,
                         const char* complaint) const {
  if (size() == 1) return;
  std::int64_t own = 0;  // It travels as a double, which holds 32 bits exactly.
  on_all([&] { own = static_cast<std::uint32_t>(std::hash<std::string>{}(describe())); });
  const std::int64_t first = from_first([&] { return own; });
  on_all([&] {
    if (own != first) fusel::fail("{}", complaint);
  });
}

void Ranks::require_same_files(const std::function<std::string()>& describe) const {
  require_same(describe, "its models, tokens or checkpoint differ from those that rank 0 finds");
}

void let_first_rank_speak(const fusel::dist::Job& job) {
  if (job.rank != 0) std::this_thread::sleep_for(std::chrono::seconds(5));
}

void end_job(const fusel::dist::Job& job, const std::exception& error) {
  let_first_rank_speak(job);
  print_error_of(job.rank, error.what());
  std::_Exit(1);
}

}  // namespace distill
