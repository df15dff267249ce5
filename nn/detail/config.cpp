#include <fusel/io/detail/json.h>
#include <fusel/nn/detail/config.h>

#include <cmath>
#include <numbers>
#include <optional>

namespace fusel::nn {
namespace {

/// The fields of an object, where null is as good as missing.
struct Fields {
  const Json& object;

  const Json& operator[](const char* key) const { return member(object, key); }

  [[noreturn]] void refuse(const char* key, const char* rule) const {
    fail("{} is {}, but {}", key, (*this)[key].is_null() ? "missing" : brief((*this)[key]), rule);
  }

  std::int64_t size(const char* key, std::int64_t usual, std::int64_t most = 1 << 24) const {
    return integer_in((*this)[key].is_null() ? Json(usual) : (*this)[key], key, 1, most);
  }

  double positive(const char* key, std::optional<double> usual = {}) const {
    const Json& value = (*this)[key];
    if (value.is_null() && usual) return *usual;
    if (!value.is_number() || value < 1e-30 || value > 1e30)
      refuse(key, "must be a positive number");
    return value;
  }

  bool flag(const char* key, bool usual) const {
    if ((*this)[key].is_null()) return usual;
    if (!(*this)[key].is_boolean()) refuse(key, "must be true or false");
    return (*this)[key];
  }

  /// For a feature that is not implemented.
  void only(const char* key, const Json& allowed) const {
    if ((*this)[key].is_null() || (*this)[key] == allowed) return;
    refuse(key, allowed.is_null() ? "that is not supported"
                                  : ("only " + allowed.dump() + " is supported").c_str());
  }

  DecoderConfig::Activation activation(const char* key, const char* usual) const {
    using enum DecoderConfig::Activation;
    const Json name = (*this)[key].is_null() ? Json(usual) : (*this)[key];
    if (name == "gelu_new" || name == "gelu_pytorch_tanh") return gelu_tanh;
    if (name == "silu" || name == "swish") return silu;
    if (name != "gelu" && name != "relu")
      refuse(key, "only gelu, gelu_new, relu and silu are supported");
    return name == "gelu" ? gelu : relu;
  }
};

/// Llama 3 slows the waves that are long beside its first context, and blends those in between.
double llama3_frequency(double frequency, Fields rope) {
  const double low = rope.positive("low_freq_factor"), high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "must be above low_freq_factor");
  const double waves =
      rope.positive("original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((waves - low) / (high - low), 0.0, 1.0);
  return frequency * (kept + (1 - kept) / rope.positive("factor"));
}

std::vector<float> rotary_frequencies(Fields fields, std::int64_t head_width) {
  const char* key = fields["rope_scaling"].is_null() ? "rope_parameters" : "rope_scaling";
  const Fields rope{fields[key]};
  const Json& type = rope["rope_type"].is_null() ? rope["type"] : rope["rope_type"];
  const bool plain = type == "default" ||
                     (type.is_null() && rope["factor"].is_null() && !rope.object.is_primitive()) ||
                     rope.object.is_null();
  if (!plain && type != "linear" && type != "llama3")
    fields.refuse(key, "only the types default, linear and llama3 are supported");
  fields.only("partial_rotary_factor", 1);
  rope.only("partial_rotary_factor", 1);
  const double theta = rope.positive("rope_theta", fields.positive("rope_theta", 10000));

  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < head_width; i += 2) {
    // In f32, as the models were trained.
    const double base = 1 / std::pow(static_cast<float>(theta),
                                     static_cast<float>(i) / static_cast<float>(head_width));
    frequencies.push_back(static_cast<float>(plain              ? base
                                             : type == "linear" ? base / rope.positive("factor")
                                                                : llama3_frequency(base, rope)));
  }
  return frequencies;
}

constexpr std::int64_t most_layers = 1024;

void read_gpt2(DecoderConfig& c, Fields fields) {
  fields.only("scale_attn_by_inverse_layer_idx", false);
  fields.only("add_cross_attention", false);
  c.vocab = fields.size("vocab_size", 50257);
  // `transformers` takes the second name of each pair too.
  c.positions = fields.size("max_position_embeddings", fields.size("n_positions", 1024));
  c.layers = fields.size("num_hidden_layers", fields.size("n_layer", 12, most_layers), most_layers);
  c.width = fields.size("hidden_size", fields.size("n_embd", 768));
  c.key_heads = c.heads = fields.size("num_attention_heads", fields.size("n_head", 12));
  c.inner = fields.size("n_inner", 4 * c.width);
  if (c.width % c.heads != 0) fields.refuse("n_head", "must divide n_embd");
  c.head_width = c.width / c.heads;
  c.activation = fields.activation("activation_function", "gelu_new");
  c.eps = fields.positive("layer_norm_epsilon", 1e-5);
  c.scaled = fields.flag("scale_attn_weights", true);
}

void read_llama(DecoderConfig& c, Fields fields, bool qwen) {
  fields.only("use_sliding_window", false);
  for (const Json& type : fields["layer_types"]) {
    if (type != "full_attention") fields.refuse("layer_types", "only full_attention is supported");
  }
  c.vocab = fields.size("vocab_size", qwen ? 151936 : 32000);
  c.positions = fields.size("max_position_embeddings", qwen ? 32768 : 2048);
  c.layers = fields.size("num_hidden_layers", 32, most_layers);
  c.width = fields.size("hidden_size", 4096);
  c.inner = fields.size("intermediate_size", qwen ? 22016 : 11008);
  c.heads = fields.size("num_attention_heads", 32);
  c.key_heads = fields.size("num_key_value_heads",
                            qwen && !fields.object.contains("num_key_value_heads") ? 32 : c.heads);
  if (c.heads % c.key_heads != 0)
    fields.refuse("num_key_value_heads", "must divide num_attention_heads");
  c.head_width = fields.size("head_dim", c.width / c.heads, 4096);
  if (c.head_width % 2 != 0) fail("head_dim is {}, but must be even", c.head_width);
  c.activation = fields.activation("hidden_act", "silu");
  c.eps = fields.positive("rms_norm_eps", 1e-6);
  c.output_bias = !qwen && fields.flag("attention_bias", false);
  c.qkv_bias = qwen || c.output_bias;
  c.mlp_bias = !qwen && fields.flag("mlp_bias", false);
  c.frequencies = rotary_frequencies(fields, c.head_width);
}

}  // namespace

DecoderConfig::DecoderConfig(std::string_view text) {
  const Json object = parse_object(text);
  const Fields fields{object};
  const Json& type = fields["model_type"];
  gpt2 = type == "gpt2";
  if (!gpt2 && type != "llama" && type != "qwen2")
    fields.refuse("model_type", "only gpt2, llama and qwen2 are supported");
  fields.only("quantization_config", nullptr);
  fields.only("auto_map", nullptr);  // it names code of the model's own
  fields.only("is_causal", true);
  if (!fields["pruned_heads"].empty()) fields.only("pruned_heads", nullptr);
  gpt2 ? read_gpt2(*this, fields) : read_llama(*this, fields, type == "qwen2");
  tied = fields.flag("tie_word_embeddings", gpt2);
  deviation = fields.positive("initializer_range", 0.02);
  json = object.dump();
}

std::string DecoderConfig::saved_with(DType dtype) const {
  Json object = Json::parse(json);
  constexpr std::array names{"float64", "float32", "bfloat16", "float16"};
  object["dtype"] = object["torch_dtype"] = names.at(static_cast<std::size_t>(dtype));
  object["tie_word_embeddings"] = tied;
  object["architectures"] = {gpt2                              ? "GPT2LMHeadModel"
                             : object["model_type"] == "llama" ? "LlamaForCausalLM"
                                                               : "Qwen2ForCausalLM"};
  return object.dump(2) + '\n';
}

}  // namespace fusel::nn
