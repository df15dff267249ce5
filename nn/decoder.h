#pragma once

#include <fusel/losses/losses.h>
#include <fusel/nn/module.h>

#include <filesystem>

namespace fusel::nn {

/// How a Decoder computes. None of it changes the function.
struct DecoderOptions {
  /// Keeps only each layer's input, and runs the layer again in backward.
  bool recompute = false;
  /// Without this, a layer is composed of plain ops, which is slower and rounds more often.
  bool fused = true;
};

/// A causal language model of the GPT-2 or the Llama family (Llama, SmolLM2, Qwen2), as a Hugging
/// Face config.json describes it. Parameters have their names in `transformers`. It has no dropout.
///
/// A layer's q, k and v share one tensor, as do its gate and up, so a write to one counts as a
/// write to all. Module::to() separates them, which costs a copy in each pass: make it where it
/// will run.
class Decoder : public Module {
 public:
  /// With random weights. A config that cannot be honoured is refused by the field's name.
  explicit Decoder(std::string_view config_json, DType dtype = DType::f32, Device device = {});
  /// From a folder with config.json and safetensors weights.
  static std::unique_ptr<Decoder> load(const std::filesystem::path& folder,
                                       DType dtype = DType::f32, Device device = {});
  /// With copies of these weights, under their names in `transformers`.
  static std::unique_ptr<Decoder> from_state_dict(std::string_view config_json, StateDict weights,
                                                  DType dtype = DType::f32, Device device = {});
  ~Decoder() override;

  /// Writes model.safetensors, its index, and a config.json with every field that the model depends
  /// on. It replaces files of those names.
  void save(const std::filesystem::path& folder) const;
  /// The config as it was given, in a normal form.
  std::string config_json() const;

  void set_options(const DecoderOptions& options);

  std::int64_t vocab_size() const;
  /// The longest sequence that it takes.
  std::int64_t max_positions() const;

  /// For [batch, time] tokens: the last hidden states and the output layer, ready for a loss.
  Head head(const Tensor& tokens) const;
  /// [batch, time, vocab], in at least f32.
  Tensor logits(const Tensor& tokens) const;

 private:
  struct Network;
  Decoder();
  std::unique_ptr<Network> network_;
};

}  // namespace fusel::nn
