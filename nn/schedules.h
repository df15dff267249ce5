#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace fusel::nn {

/// A learning rate that rises in a line to `peak` over the first `warmup` steps, and then falls
/// along a cosine to `floor` at step `steps`. Use it as optimizer.set_lr(schedule(step)), from step
/// 0.
struct WarmupCosine {
  double peak = 1e-3;
  std::int64_t warmup = 0, steps = 1;
  double floor = 0;

  double operator()(std::int64_t step) const {
    if (step < warmup) return peak * static_cast<double>(step + 1) / static_cast<double>(warmup);
    if (step >= steps) return floor;
    const double done = static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
    return floor + (peak - floor) * (1 + std::cos(std::numbers::pi * done)) / 2;
  }
};

/// The same rise, then `peak`, and over the last `decay` steps a fall in a line to `floor`. Until
/// that fall, a longer run has the same rates. Without one the rate is constant.
struct WarmupStableDecay {
  double peak = 1e-3;
  std::int64_t warmup = 0, steps = 1, decay = 0;
  double floor = 0;

  double operator()(std::int64_t step) const {
    if (step < warmup) return WarmupCosine{peak, warmup}(step);
    if (step < steps - decay || decay == 0) return peak;
    const double left = static_cast<double>(steps - step) / static_cast<double>(decay);
    return floor + (peak - floor) * std::fmax(left, 0);
  }
};

}  // namespace fusel::nn
