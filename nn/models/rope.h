#pragma once

#include <fusel/nn/models/config.h>
#include <fusel/tensor/tensor.h>

#include <mutex>

namespace fusel::nn {

/// Rotary positions: pair i of a head at position t turns by the angle t · inv_freq[i].
class Rope {
 public:
  /// Reads the fields of `transformers` 4 or 5, and writes back those of both.
  Rope(Config& config, std::int64_t head_dim, std::int64_t max_positions);

  /// The cosines and the sines for the first `time` positions, each [time, head_dim / 2].
  std::pair<Tensor, Tensor> tables(std::int64_t time, Device device) const;

 private:
  std::vector<float> inv_freq_;
  mutable std::mutex mutex_;
  mutable Tensor table_;  // It is [2, time, head_dim / 2], and grows as needed.
};

}  // namespace fusel::nn
