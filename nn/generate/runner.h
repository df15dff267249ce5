#pragma once

#include <fusel/nn/models/network.h>

namespace fusel::nn {

struct Sequence {
  Int length() const { return std::ssize(tokens); }

  std::uint64_t number;
  Int index, prompt_length;
  std::vector<Int> tokens;  // the prompt, and the answer so far
  /// Some RoPEs go by a sequence's length. The tokens before this one are turned as for this
  /// length.
  Int rope_length;
  std::vector<Int> blocks{};  // of the cache, which has all its tokens but the last
};

/// The device's side of the engine. It holds the cache, and runs the model on it.
class Runner {
 public:
  Runner(const Decoder::Network& network, const GenerateOptions& options, Int blocks);

  /// Fills the cache for sequences that have just been given their blocks.
  void prefill(std::span<const Sequence> sequences) const;
  /// Draws [steps, sequences] tokens, and waits for the device once. After logits that are not
  /// finite, a token is -1.
  std::vector<Int> decode(std::span<const Sequence> sequences, Int steps) const;

 private:
  Tensor on_device(const std::vector<Int>& values, const Shape& shape) const;
  /// Each list is a row, filled up with its first value.
  Tensor padded(std::span<const Sequence> sequences, std::vector<Int> Sequence::* list,
                Int width) const;
  Tensor sample(const Tensor& logits, const Tensor& streams, const Tensor& positions) const;

  const Decoder::Network& network_;
  const GenerateOptions& options_;
  Device device_;
  std::vector<LayerState> states_;
};

}  // namespace fusel::nn
