#pragma once
// A model family is data: a function from config.json to this description, from which its layers
// are built.

#include <fusel/io/safetensors.h>
#include <fusel/nn/models/config.h>
#include <fusel/nn/models/rope.h>
#include <fusel/nn/tokenizer.h>
#include <fusel/ops/detail/delta_rule.h>

#include <functional>

namespace fusel::nn {

struct NormSpec {
  double eps = 0;
  double offset = 0;     // Gemma's RMSNorm multiplies by 1 + weight.
  bool centers = false;  // Whether it is a LayerNorm, with a bias.
};

/// Whether the queries and the keys are normalised before RoPE, and over what.
enum class QkNorm : std::uint8_t { none, each_head, all_heads };

struct AttentionSpec {
  Int num_heads = 0, num_kv_heads = 0, head_dim = 0;
  std::optional<double> scale{};       // Unset, it is 1 / √head_dim.
  std::shared_ptr<const Rope> rope{};  // Layers share its tables. It is null without RoPE.
  bool qkv_bias = false, output_bias = false;
  QkNorm qk_norm = QkNorm::none;
  std::optional<Int> window{};
  bool gated = false;  // Whether each query is followed by a gate for its head's result.
  /// A query at position t is multiplied by 1 + query_growth · log(1 + ⌊t / context⌋).
  double query_growth = 0;
  Int context = INT64_MAX;
};

struct MlpSpec {
  Int intermediate_size = 0;
  Activation activation = Activation::silu;
  bool gated = true;  // Whether it is down(act(gate(x)) · up(x)), and not down(act(up(x))).
  bool bias = false;
};

/// Each expert is the layer's MLP.
struct ExpertsSpec {
  Int count, active;
  bool normalizes;  // Whether the active ones' probabilities are made to sum to 1.
  Int shared_size;  // the neurons of one more MLP that every token takes, or 0
};

struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;
  std::optional<DeltaHeads> delta_net{};  // It takes the place of attention.
  std::optional<ExpertsSpec> experts{};
};

/// The modules' names in `transformers`. The defaults are Llama's, which most families share.
struct WeightNames {
  std::string layer_prefix(std::size_t number) const {
    return fmt::format("{}.{}.{}.", base, layers, number);
  }

  std::string base = "model";  // All but the head is under this prefix.
  std::string embed_tokens = "embed_tokens", layers = "layers", final_norm = "norm";
  std::string embed_positions{};  // It is empty unless positions are learnt.
  // The norms of each half's input and of its output. A layer has those that have a name.
  std::string attention_norm = "input_layernorm", mlp_norm = "post_attention_layernorm";
  std::string attention_output_norm{}, mlp_output_norm{};
  std::string q_norm = "self_attn.q_norm", k_norm = "self_attn.k_norm";
  // Each of these two lists has a single name if one weight holds all its projections.
  std::vector<std::string> qkv{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  std::vector<std::string> gate_up{"mlp.gate_proj", "mlp.up_proj"};
  std::string output = "self_attn.o_proj", down = "mlp.down_proj";
  bool transposed = false;  // Whether the layers' weights are stored as [in, out].
};

struct ModelSpec {
  const char* tokenizer_class = nullptr;  // its family's
  bool forces_tokenizer_class = false;    // Whether AutoTokenizer ignores the class that is saved.
  Int vocab_size = 0, hidden_size = 0;
  Int max_positions = 0;  // A scaled RoPE may reach past max_position_embeddings.
  std::optional<Int> padding_idx{};
  std::vector<LayerSpec> layers{};
  Int layer_period = 1;  // Every so many layers, one is of another kind than the rest.
  NormSpec norm{};
  bool tied = false;
  double embedding_scale = 1, residual_scale = 1, logit_scale = 1, softcap = 0;
  double initializer_range = 0;
  WeightNames names{};
  bool quantized = false;  // Whether the layers' matrices are to be held in FP8.

  /// Says why `transformers` would refuse this config though fusel can run it, or is empty.
  std::string unportable{};
  /// The config as it was given, and with every field that the model depends on written out.
  Json given{}, complete{};

  bool has_experts() const;
  /// Throws if the model only runs forward.
  void require_trainable() const;

  /// Lower bounds, for refusing a model that cannot fit before it fills the device.
  double parameter_count() const;
  double layer_weights() const;  // those of its parameters that are in the layers' matrices
  double weight_bytes(DType dtype) const;
  double activations_per_token() const;
  /// An upper estimate for a forward pass that keeps no history.
  double inference_bytes_per_token(DType dtype) const;
};

/// Missing fields take the defaults of `transformers`. What cannot be honoured is refused by name.
ModelSpec read_spec(std::string_view config_json);

/// Maps the weights of the text model in a folder. The bytes of one in FP8 have a name with this
/// suffix.
inline const std::string e4m3_suffix = "_e4m3";
StateDict load_weights(const std::filesystem::path& folder);

/// The `count` layers, in rising order, with the least sum of prices among those that keep the
/// model's period. llama.cpp reads no period, but assumes the published one.
std::vector<Int> cheapest_layers(const ModelSpec& spec, Int count,
                                 const std::function<double(Int place, Int layer)>& price);
/// Those that are as evenly spread from the first to the last as they can be.
std::vector<Int> spread_layers(const ModelSpec& spec, Int count);

/// The config of a model that has only these layers of `spec`, in this order.
Json config_with_layers(const ModelSpec& spec, const std::vector<Int>& layers);
/// Renames those layers' weights, and drops the others'. The names may lack the model's prefix.
StateDict weights_of_layers(const StateDict& all, const std::string& list,
                            const std::vector<Int>& layers);

struct PrunedSize;
/// What is left of a model at that size. Without `layers`, they are evenly spread.
ModelSpec pruned_spec(const ModelSpec& whole, const PrunedSize& size, std::vector<Int> layers = {});

// What a model's folder must say, so that other programs read it as fusel has trained it.

/// One of a tokenizer's JSON files, or null if it has none of that name. A tokenizer.json comes
/// without its merges.
Json parse_file(const Tokenizer& tokenizer, const std::string& name);

/// The same tokenizer, in files that `transformers` 4 and 5 read alike beside a model of any
/// family. Its config.json then has just the special tokens' ids, as `model` is to be saved with.
Tokenizer portable_tokenizer(Tokenizer tokenizer, const ModelSpec& model);

/// Writes the weights with an index, the config, and the tokenizer's files. With `is_portable`, the
/// tokenizer is a result of portable_tokenizer().
void save_folder(const std::filesystem::path& folder, const ModelSpec& spec, StateDict weights,
                 const Tokenizer& tokenizer, bool is_portable);

}  // namespace fusel::nn
