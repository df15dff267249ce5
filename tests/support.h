#pragma once

#include <fusel/fusel.h>

#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <functional>
#include <limits>
#include <numbers>

namespace fusel::test {

using Values = std::vector<double>;
using Ids = std::vector<std::int64_t>;
using Tensors = std::vector<Tensor>;

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
inline const std::vector<DType> float_dtypes{DType::f64, DType::f32, DType::bf16, DType::f16};

/// `portable` is a GPU with its general kernels forced.
enum class Where : std::uint8_t { cpu, cuda, portable };

/// A suite that runs on each device. Without a GPU its GPU tests skip, or fail if the environment
/// has FUSEL_REQUIRE_GPU=1.
class OnDevice : public testing::TestWithParam<Where> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Tensor floats(const Values& values, const Shape& shape, DType dtype = DType::f32) const {
    return from_vector(values, shape).to(dtype).to(device);
  }
  Tensor ids(const Ids& values, const Shape& shape) const {
    return from_vector(values, shape).to(device);
  }
  Tensor ids(const Ids& values) const { return from_vector(values).to(device); }
  Tensor normal(const Shape& shape, double deviation = 1, DType dtype = DType::f32) const {
    return (randn(shape, compute_dtype(dtype), device) * deviation).to(dtype);
  }
  Tensor labels_for(const Shape& shape, std::int64_t vocab) const {
    return randint(0, vocab, shape, DType::i64, device);
  }

  /// The most memory that `work` holds above what was allocated before it.
  std::size_t peak_of(const std::function<void()>& work) const;

  Device device;
};

/// A test with an empty folder of its own.
class InFolder : public testing::Test {
 protected:
  InFolder();
  ~InFolder() override;

  std::filesystem::path write(const std::string& name, const std::string& bytes) const;

  std::filesystem::path folder;
  /// A tiny file of each version of each format. They are never made anew.
  const std::filesystem::path stored = FUSEL_STORED;
};

std::string name_of(const testing::TestParamInfo<Where>& info);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define ON_EACH_DEVICE(Suite) \
  using Suite = OnDevice;     \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Where::cpu, Where::cuda), name_of)

/// For suites whose kernels have a Hopper path and a general one.
#define ON_EACH_PATH(Suite)                                                                    \
  using Suite = OnDevice;                                                                      \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Where::cpu, Where::cuda, Where::portable), \
                           name_of)
// NOLINTEND(bugprone-macro-parentheses)

inline Values values(const Tensor& x) { return x.to_vector<double>(); }
inline Tensor leaf(const Tensor& x) { return x.detach().clone().requires_grad_(); }

/// Each element within atol + rtol * |expected|. Infinities and NaNs must match.
testing::AssertionResult close(const Values& actual, const Values& expected, double rtol,
                               double atol = 0);
inline testing::AssertionResult close(const Tensor& actual, const Values& expected, double rtol,
                                      double atol = 0) {
  return close(values(actual), expected, rtol, atol);
}

double norm(const Values& x);
/// ‖actual - expected‖, where equal infinities do not differ.
double distance(const Values& actual, const Values& expected);
inline double relative_error(const Tensor& actual, const Values& expected) {
  return distance(values(actual), expected) / norm(expected);
}

/// Whether `work`, and a wait for each device after it, throws an Error that has all of `parts`.
testing::AssertionResult throws(const std::function<void()>& work,
                                const std::vector<std::string>& parts);

/// The same values in memory that is not contiguous. Each `way` in [0, 4) lays it out differently.
Tensor strided(const Tensor& x, int way);

std::int64_t environment_number(const char* name, std::int64_t otherwise);

}  // namespace fusel::test
