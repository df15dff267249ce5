#include "support.h"

#include <fmt/core.h>

#include <array>
#include <fstream>

namespace fusel::test {
namespace {

const bool portable_by_environment = portable_kernels();

}  // namespace

void OnDevice::SetUp() {
  manual_seed(0);
  if (GetParam() == Where::cpu) return;
  if (cuda_device_count() == 0) {
    if (environment_number("FUSEL_REQUIRE_GPU", 0) != 0) FAIL() << "there is no GPU";
    GTEST_SKIP() << "there is no GPU";
  }
  device = Device::best();
  set_portable_kernels(portable_by_environment || GetParam() == Where::portable);
}

void OnDevice::TearDown() {
  set_portable_kernels(portable_by_environment);
  set_memory_limit(device, SIZE_MAX);
  synchronize(device);
}

std::size_t OnDevice::peak_of(const std::function<void()>& work) const {
  const std::size_t before = memory_stats(device).allocated_bytes;
  reset_peak_memory(device);
  work();
  return memory_stats(device).peak_allocated_bytes - before;
}

InFolder::InFolder() {
  std::string name = std::filesystem::temp_directory_path() / "fusel-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw Error("cannot make " + name);
  folder = name;
}

InFolder::~InFolder() { std::filesystem::remove_all(folder); }

std::filesystem::path InFolder::write(const std::string& name, const std::string& bytes) const {
  std::ofstream(folder / name, std::ios::binary) << bytes;
  return folder / name;
}

std::string name_of(const testing::TestParamInfo<Where>& info) {
  return std::array{"cpu", "cuda", "cuda_portable"}.at(static_cast<std::size_t>(info.param));
}

testing::AssertionResult close(const Values& actual, const Values& expected, double rtol,
                               double atol) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i], e = expected[i];
    if (a == e || (std::isnan(a) && std::isnan(e))) continue;
    if (std::isfinite(e) && std::abs(a - e) <= atol + rtol * std::abs(e)) continue;
    return testing::AssertionFailure() << fmt::format("element {} is {}, not {}", i, a, e);
  }
  return testing::AssertionSuccess();
}

double norm(const Values& x) {
  double squares = 0;
  for (const double v : x) squares += std::isinf(v) ? 0 : v * v;
  return std::sqrt(squares);
}

double distance(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) return inf;
  double squares = 0;
  const double *a = actual.data(), *e = expected.data();
  for (const double* end = a + actual.size(); a != end; ++a, ++e) {
    if (*a != *e) squares += (*a - *e) * (*a - *e);
  }
  return std::sqrt(squares);
}

testing::AssertionResult throws(const std::function<void()>& work,
                                const std::vector<std::string>& parts) {
  try {
    work();
    synchronize(Device::best());
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) != std::string::npos) continue;
      return testing::AssertionFailure() << '"' << message << "\" lacks \"" << part << '"';
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

Tensor strided(const Tensor& x, int way) {
  if (x.dim() == 0) return x;
  const NoGrad no_grad;
  const int last = x.dim() - 1;
  const auto room = [&](int dim, std::int64_t size) {
    return full(x.shape().with(dim, size), is_floating(x.dtype()) ? not_a_number : 1, x.dtype(),
                x.device());
  };
  const std::int64_t width = x.size(last);
  const int outer = std::max(0, last - 1);
  switch (way) {
    case 0: return narrow(room(last, width + 3), last, 1, width).copy_(x);
    case 1: return slice(room(last, 2 * width), last, 0, 2 * width, 2).copy_(x);
    case 2: return narrow(room(outer, x.size(outer) + 1), outer, 1, x.size(outer)).copy_(x);
    default: return transpose(transpose(x, 0, last).clone(), 0, last);
  }
}

std::int64_t environment_number(const char* name, std::int64_t otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? std::stoll(value) : otherwise;
}

}  // namespace fusel::test
