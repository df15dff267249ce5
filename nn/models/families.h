#pragma once

#include <fusel/nn/models/spec.h>

#include <functional>

namespace fusel::nn {

// Each family is a function in the file of its name, in the folder `families`.
using ReadSpec = ModelSpec(Config& config);
ReadSpec gemma3_spec, gpt2_spec, granite_spec, llama_spec, ministral_spec, ministral3_spec,
    mistral_spec, olmo2_spec, olmo3_spec, phi3_spec, qwen2_spec, qwen3_spec, qwen3_5_spec,
    qwen3_5_moe_spec, qwen3_moe_spec, smollm3_spec;

struct Family {
  ReadSpec* read;
  const char *architecture, *tokenizer_class;  // These are the classes in `transformers`.
};

/// By `model_type`.
inline const std::map<std::string, Family> families{
    {"gemma3_text", {gemma3_spec, "Gemma3ForCausalLM", "GemmaTokenizer"}},
    {"gpt2", {gpt2_spec, "GPT2LMHeadModel", "GPT2Tokenizer"}},
    {"granite", {granite_spec, "GraniteForCausalLM", "GPT2Tokenizer"}},
    {"llama", {llama_spec, "LlamaForCausalLM", "LlamaTokenizer"}},
    {"ministral", {ministral_spec, "MinistralForCausalLM", "LlamaTokenizer"}},
    {"ministral3", {ministral3_spec, "Ministral3ForCausalLM", "LlamaTokenizer"}},
    {"mistral", {mistral_spec, "MistralForCausalLM", "LlamaTokenizer"}},
    {"olmo2", {olmo2_spec, "Olmo2ForCausalLM", "GPTNeoXTokenizer"}},
    {"olmo3", {olmo3_spec, "Olmo3ForCausalLM", "GPTNeoXTokenizer"}},
    {"phi3", {phi3_spec, "Phi3ForCausalLM", "LlamaTokenizer"}},
    {"qwen2", {qwen2_spec, "Qwen2ForCausalLM", "Qwen2Tokenizer"}},
    {"qwen3", {qwen3_spec, "Qwen3ForCausalLM", "Qwen2Tokenizer"}},
    {"qwen3_5_moe_text", {qwen3_5_moe_spec, "Qwen3_5MoeForCausalLM", "Qwen3_5Tokenizer"}},
    {"qwen3_5_text", {qwen3_5_spec, "Qwen3_5ForCausalLM", "Qwen3_5Tokenizer"}},
    {"qwen3_moe", {qwen3_moe_spec, "Qwen3MoeForCausalLM", "Qwen2Tokenizer"}},
    {"smollm3", {smollm3_spec, "SmolLM3ForCausalLM", "PreTrainedTokenizerFast"}}};

// The rest are what Llama's relatives share. A family first fills in the defaults in which it
// differs from Llama.

/// The sizes, norms and MLP. The layers have no RoPE, window or bias yet.
ModelSpec llama_like_spec(Config& config, const char* activation_key = "hidden_act");

/// The field in which `transformers` looks for RoPE's parameters.
const char* rope_key(const Config& config);

/// Gives every layer the config's RoPE, on the whole of each head or on `dims` of it. It reads the
/// fields of `transformers` 4 or 5, and writes back both.
void add_rope(ModelSpec& spec, Config& config, std::optional<Int> dims = {});

/// The same on the share of each head that `partial_rotary_factor` gives.
void add_partial_rope(ModelSpec& spec, Config& config, double usual_share);

/// For a family whose sliding layers have a RoPE of their own. `rope_scaling` is for the others.
void add_both_ropes(ModelSpec& spec, Config& config, double full_theta, double sliding_theta);

/// Reads `attention_bias`, and `mlp_bias` if the family has it.
void add_biases(ModelSpec& spec, Config& config, bool reads_mlp_bias);

/// For a family that knows no `layer_types`. Every layer gets `sliding_window` if `slides`.
void add_uniform_window(ModelSpec& spec, Config& config, bool slides);

/// Which layers `layer_types` says are of this type, and not `full_attention`. Without that field,
/// they are those for which `usual` holds.
std::vector<bool> layers_of_type(const ModelSpec& spec, Config& config, const char* type,
                                 const std::function<bool(Int)>& usual);

/// Gives `sliding_window` to those of the type `sliding_attention`.
void add_windows(ModelSpec& spec, Config& config, const std::function<bool(Int)>& slides);

/// Some readers of a config go by a rule, such as an interval, and not by its lists of layers. This
/// makes each such field true of the layers, or takes it away if no value is.
void restate_layer_rules(ModelSpec& spec, Config& config);

/// What Qwen2 and Qwen3 share, and what OLMo 2 and 3 do.
ModelSpec qwen_like_spec(Config& config);
ModelSpec olmo_like_spec(Config& config);

/// Makes a layer's MLP a mixture, by the fields of Qwen's configs.
void add_experts(LayerSpec& layer, Config& config, bool normalizes, Int shared_size);

}  // namespace fusel::nn
