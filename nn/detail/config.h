#pragma once
// What a Hugging Face config.json says of a decoder.

#include <fusel/tensor/dtype.h>

#include <string_view>
#include <vector>

namespace fusel::nn {

struct DecoderConfig {
  enum class Activation : std::uint8_t { gelu, gelu_tanh, relu, silu };

  /// Missing fields take the defaults of `transformers`.
  explicit DecoderConfig(std::string_view text);

  /// The text to save beside weights of this dtype.
  std::string saved_with(DType dtype) const;

  std::string json;
  bool gpt2;
  std::int64_t vocab, positions, layers, width, inner, heads, key_heads, head_width;
  Activation activation;
  double eps, deviation;
  bool tied, scaled = true;
  bool qkv_bias = true, output_bias = true, mlp_bias = true;
  std::vector<float> frequencies;  // of the rotary pairs
};

}  // namespace fusel::nn
