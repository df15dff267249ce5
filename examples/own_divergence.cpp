// A divergence of your own, which never holds all the logits, with the tests that it deserves.

#include <fusel/fusel.h>

#include <gtest/gtest.h>

#include <chrono>
#include <iostream>

using namespace fusel;

namespace {

/// The squared Hellinger distance, 1 - Σ √(p q), of each row.
Tensor hellinger(const Tensor& student_logits, const Tensor& teacher_logits) {
  return 1 - sum(exp((log_softmax(student_logits, -1) + log_softmax(teacher_logits, -1)) / 2), -1);
}

Tensor dense(const Head& student, const Head& teacher) {
  return mean(hellinger(logits(student), logits(teacher).detach()));
}

TEST(Hellinger, PassesGradcheck) {
  const Tensor hidden = randn({2, 3, 3}, DType::f64).requires_grad_();
  const Head teacher{
      .hidden = randn({2, 3, 4}, DType::f64), .weight = randn({7, 4}, DType::f64), .scale = 0.5};
  const Tensor labels = from_vector<std::int64_t>({-100, 1, 2, -100, -100, 3}, {2, 3});
  nn::Linear output(3, 7);
  const auto loss = [&](const Tensor& x) {
    return map_logits(output.head(x), teacher, hellinger, {.labels = labels, .chunk_rows = 2});
  };
  EXPECT_TRUE(nn::gradcheck(output, [&] { return loss(hidden); }));
  output.to(DType::f64);
  EXPECT_TRUE(gradcheck([&](const auto& x) { return loss(x[0]); }, {hidden}));
}

TEST(Hellinger, InChunksGivesTheSameInLessMemory) {
  const Device device = Device::best();
  const auto normal = [&](const Shape& shape) { return randn(shape, DType::f32, device) / 2; };
  const Head student{normal({4, 256, 16}), normal({4000, 16}).requires_grad_()};
  const Head teacher{normal({4, 256, 32}), normal({4000, 32})};
  std::vector<Tensor> gradients;
  std::vector<std::size_t> peaks;
  for (const bool in_chunks : {false, true}) {
    reset_peak_memory(device);
    const auto start = std::chrono::steady_clock::now();
    const Tensor loss = in_chunks ? map_logits(student, teacher, hellinger, {.chunk_rows = 64})
                                  : dense(student, teacher);
    gradients.push_back(grad(loss, {student.weight})[0].to(Device::cpu()));
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    peaks.push_back(memory_stats(device).peak_allocated_bytes);
    std::cout << (in_chunks ? "chunked: " : "dense: ") << time.count() << " ms, "
              << (peaks.back() >> 20) << " MiB\n";
  }
  EXPECT_LT((norm(gradients[1] - gradients[0]) / norm(gradients[0])).item<double>(), 1e-5);
  EXPECT_LT(peaks[1], peaks[0] / 8);
}

}  // namespace
