#include <fusel/nn/models/families.h>

#include <fmt/ranges.h>

#include <ranges>

namespace fusel::nn {
namespace {

/// Such weights are E4M3 times their scales, and are widened as they are loaded.
bool is_plain_fp8(const Json& quantization) {
  const Json& method = member(quantization, "quant_method");
  return method == "fp8" || method == "fbgemm_fp8" ||
         (method == "compressed-tensors" && member(quantization, "format") == "float-quantized" &&
          member(quantization, "transform_config").empty());
}

/// The size of a block is later taken from the number of scales, which a shorter last one would
/// upset.
void require_whole_blocks(const Json& quantization, const ModelSpec& spec) {
  std::vector<Json> shapes{member(quantization, "weight_block_size")};
  for (const Json& group : member(quantization, "config_groups"))
    shapes.push_back(member(member(group, "weights"), "block_structure"));
  const AttentionSpec& a = spec.layers[0].attention;
  const Int packed = spec.names.qkv.size() == 1 ? a.num_heads + 2 * a.num_kv_heads : 0;
  for (const Json& shape : shapes) {
    for (const Json& side : shape) {
      const Int block = integer_in(side, "a block's size in quantization_config", 1, INT32_MAX);
      for (const Int size : {spec.hidden_size, spec.layers[0].mlp.intermediate_size,
                             spec.layers.back().mlp.intermediate_size, a.num_heads * a.head_dim,
                             a.num_kv_heads * a.head_dim, packed * a.head_dim}) {
        if (size > block && size % block != 0)
          fail("quantization_config has blocks of {}, which do not divide a size of {}", block,
               size);
      }
    }
  }
}

/// The config of the text model, if this one wraps it with a model that sees images.
Json unwrapped(const Json& outer) {
  static const std::map<Json, const char*> usual_types{{"gemma3", "gemma3_text"},
                                                       {"mistral3", "mistral"},
                                                       {"qwen3_5", "qwen3_5_text"},
                                                       {"qwen3_5_moe", "qwen3_5_moe_text"}};
  const Json& type = member(outer, "model_type");
  if (!usual_types.contains(type)) return outer;
  Json text = member(outer, "text_config");
  if (!text.is_object()) Config(outer).refuse("text_config", "must be an object");
  text.emplace("model_type", usual_types.at(type));
  // The head is the wrapper's own.
  text["tie_word_embeddings"] =
      Config(outer).flag("tie_word_embeddings", type == "gemma3" || type == "mistral3");
  text.erase("final_logit_softcapping");
  for (const char* key : {"bos_token_id", "eos_token_id", "quantization_config", "auto_map",
                          "transformers_weights"}) {
    if (!member(outer, key).is_null()) text[key] = outer[key];
  }
  return text;
}

/// The outputs of the mixer's projections, and the inputs of its last one.
std::pair<Int, Int> mixer_widths(const LayerSpec& layer) {
  if (const auto& h = layer.delta_net) return {h->channels() + h->values(), h->values()};
  const AttentionSpec& a = layer.attention;
  return {((a.gated ? 2 : 1) * a.num_heads + 2 * a.num_kv_heads) * a.head_dim,
          a.num_heads * a.head_dim};
}

}  // namespace

ModelSpec read_spec(std::string_view config_json) {
  Json given = unwrapped(parse_object(config_json));
  const Json quantization = member(given, "quantization_config");
  if (is_plain_fp8(quantization)) given.erase("quantization_config");
  Config config(given);
  const auto family = families.find(config["model_type"].is_string() ? config["model_type"] : "");
  if (family == families.end()) {
    config.refuse("model_type", fmt::format("only {} are supported",
                                            fmt::join(std::views::keys(families), ", ")));
  }
  config.require("quantization_config", nullptr);
  // This names code of the model's own, for which a saved student has no files. Phi-3 is published
  // with such code, and `transformers` has since taken it in.
  if (family->first != "phi3") config.require("auto_map", nullptr);
  config.require("transformers_weights", nullptr);  // It names another file of weights.
  config.require("is_causal", true);
  if (!config["pruned_heads"].empty()) config.require("pruned_heads", nullptr);

  ModelSpec spec = family->second.read(config);
  spec.tokenizer_class = family->second.tokenizer_class;
  require_whole_blocks(quantization, spec);
  restate_layer_rules(spec, config);
  for (const LayerSpec& layer : spec.layers) {
    if (const auto& rope = layer.attention.rope)
      spec.max_positions = std::max(spec.max_positions, rope->max_positions());
  }
  spec.initializer_range = config.positive("initializer_range", 0.02);
  config.set("architectures", Json::array({family->second.architecture}));
  spec.given = given;
  spec.complete = config.completed();
  spec.complete.erase("auto_map");
  return spec;
}

bool ModelSpec::has_experts() const {
  return std::ranges::any_of(layers, [](const LayerSpec& x) { return x.experts.has_value(); });
}

void ModelSpec::require_trainable() const {
  if (quantized) fail("a model in FP8 cannot be trained or pruned");
  if (has_experts()) {
    fail(
        "a mixture of experts can only teach, as its routing and its experts have no gradients "
        "here");
  }
}

double ModelSpec::parameter_count() const {
  auto rows = static_cast<double>(vocab_size * (tied ? 1 : 2));
  if (!names.embed_positions.empty()) rows += static_cast<double>(max_positions);
  return rows * static_cast<double>(hidden_size) + layer_weights();
}

double ModelSpec::weight_bytes(DType dtype) const {
  return parameter_count() * size_of(dtype) -
         (quantized ? layer_weights() * (size_of(dtype) - 1) : 0);
}

double ModelSpec::layer_weights() const {
  double rows = 0;
  for (const LayerSpec& layer : layers) {
    const auto [outputs, inputs] = mixer_widths(layer);
    const ExpertsSpec experts = layer.experts.value_or(ExpertsSpec{1, 1, false, 0});
    const Int neurons = experts.count * layer.mlp.intermediate_size + experts.shared_size;
    rows += static_cast<double>(outputs + inputs + (layer.mlp.gated ? 3 : 2) * neurons);
  }
  return rows * static_cast<double>(hidden_size);
}

/// A layer keeps the input and the output of both norms, the queries and the attention's output,
/// and the inputs of its MLP's GEMMs. A DeltaNet keeps both sides of its convolution, its deltas
/// and states, and four tensors around its gate. Each active expert has an input and an output.
double ModelSpec::activations_per_token() const {
  double count = 0;
  for (const LayerSpec& layer : layers) {
    const auto [outputs, inputs] = mixer_widths(layer);
    const Int neurons = layer.mlp.intermediate_size;
    count += static_cast<double>(4 * hidden_size +
                                 (layer.delta_net ? 2 * outputs + 6 * inputs : 2 * inputs) +
                                 (layer.experts ? layer.experts->active * (hidden_size + neurons)
                                                : (layer.mlp.gated ? 3 : 1) * neurons));
  }
  return count;
}

double ModelSpec::inference_bytes_per_token(DType dtype) const {
  return 2 * activations_per_token() / static_cast<double>(layers.size()) * size_of(dtype);
}

}  // namespace fusel::nn
