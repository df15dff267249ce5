#pragma once

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/tensor.h>

#include <functional>
#include <mutex>

namespace fusel::nn {

/// Pair i of a head at position t turns by the angle t · inv_freq[i], and grows by `magnitude`.
struct RopeFrequencies {
  std::vector<float> inv_freq{};
  double magnitude = 1;
  /// LongRoPE has other frequencies for every token of a sequence that is longer than this.
  Int longest_short = INT64_MAX;
  std::vector<float> long_inv_freq{};
  /// Dynamic scaling has others for each length past that, which this gives as [..., pairs].
  std::function<Tensor(const Tensor& seq_lens)> inv_freq_at{};
  /// The longest sequence that the scaling is meant for, or 0 if it does not say.
  Int max_positions = 0;
};

/// The tables of rotary(), which grow as they are needed.
class Rope {
 public:
  struct Tables {
    Tensor cos, sin;
  };

  explicit Rope(RopeFrequencies frequencies) : frequencies_(std::move(frequencies)) {}

  /// The arguments are a TokenBatch's.
  Tables tables(const Tensor& positions, const Tensor& seq_lens, Int max_len) const;

  /// Whether a sequence that has just grown to this length turns its earlier tokens otherwise.
  /// Under dynamic scaling, cached keys stay as they are, as in `transformers`.
  bool changes_at(Int length) const {
    return !frequencies_.inv_freq_at && length - 1 == frequencies_.longest_short;
  }

  Int max_positions() const { return frequencies_.max_positions; }

 private:
  Tensor table_for(Int length, Device device) const;

  RopeFrequencies frequencies_;
  mutable std::mutex mutex_;
  /// Each is [cos and sin, short and long, positions, pairs]. A CUDA graph may still read an older
  /// one.
  mutable std::vector<Tensor> tables_;
};

}  // namespace fusel::nn
