#pragma once
// A model family is data: a function from config.json to this description, which one Block runs.

#include <fusel/nn/models/config.h>
#include <fusel/nn/models/rope.h>

namespace fusel::nn {

struct NormSpec {
  enum class Kind : std::uint8_t { layer, rms };

  Kind kind = Kind::rms;
  double eps = 0;
};

struct AttentionSpec {
  std::int64_t num_heads = 0, num_kv_heads = 0, head_dim = 0;
  std::optional<double> scale{};       // Unset, it is 1 / √head_dim.
  std::shared_ptr<const Rope> rope{};  // Layers share its tables. It is null without RoPE.
  bool qkv_bias = false, output_bias = false;
};

struct MlpSpec {
  std::int64_t intermediate_size = 0;
  Activation activation = Activation::silu;
  bool gated = true;  // Whether it is down(act(gate(x)) · up(x)), and not down(act(up(x))).
  bool bias = false;
};

struct LayerSpec {
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;
};

/// The modules' names in `transformers`. The defaults are Llama's, which most families share.
struct WeightNames {
  std::string base = "model";  // All but the head is under this prefix.
  std::string embed_tokens = "embed_tokens", layers = "layers", final_norm = "norm";
  std::string embed_positions{};  // It is empty unless positions are learnt.
  std::string attention_norm = "input_layernorm", mlp_norm = "post_attention_layernorm";
  std::string qkv{};  // If it is set, one weight holds the next three.
  std::string q = "self_attn.q_proj", k = "self_attn.k_proj", v = "self_attn.v_proj";
  std::string output = "self_attn.o_proj";
  std::string gate = "mlp.gate_proj", up = "mlp.up_proj", down = "mlp.down_proj";
  bool transposed = false;  // Whether the layers' weights are stored as [in, out].
};

struct ModelSpec {
  const char* architecture = nullptr;  // These are the classes in `transformers`.
  const char* tokenizer_class = nullptr;
  bool forces_tokenizer_class = false;  // Whether AutoTokenizer ignores the class that is saved.
  std::int64_t vocab_size = 0, hidden_size = 0, max_positions = 0;
  std::optional<std::int64_t> padding_idx{};
  std::vector<LayerSpec> layers{};
  NormSpec final_norm{};
  bool tied = false;
  double initializer_range = 0;
  WeightNames names{};

  /// Says why `transformers` would refuse this config though fusel can run it, or is empty.
  std::string unportable{};
  /// The config as it was given, and with every field that the model depends on written out.
  Json given{}, complete{};

  /// Lower bounds, for refusing a model that cannot fit before it fills the device.
  double parameter_count() const;
  double activations_per_token() const;
};

/// Missing fields take the defaults of `transformers`. What cannot be honoured is refused by name.
ModelSpec read_spec(std::string_view config_json);

// The families, each in the file of its name.
ModelSpec gpt2_spec(Config& config);
ModelSpec llama_spec(Config& config);
ModelSpec qwen2_spec(Config& config);

/// The fields that Llama's relatives share, with the defaults that differ among them.
struct LlamaDefaults {
  std::int64_t vocab_size, intermediate_size, max_positions;
};
ModelSpec llama_like_spec(Config& config, LlamaDefaults defaults);

}  // namespace fusel::nn
