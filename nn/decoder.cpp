#include <fusel/io/detail/file.h>
#include <fusel/nn/decoder.h>
#include <fusel/nn/detail/config.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/attention.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/norm.h>
#include <fusel/ops/products.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/random.h>

#include <cmath>
#include <mutex>

namespace fusel::nn {
namespace {

using Int = std::int64_t;

/// How a new parameter starts.
struct Start {
  double mean, deviation;
};

/// Gives the parameter of this name and shape: a new one, or one from a file.
using Make = std::function<Tensor(const std::string& name, const Shape& shape, Start start)>;

/// A projection or a norm.
struct Affine {
  Tensor weight{}, bias{};
};

struct Layer {
  Affine attention_norm, query, key, value, output;  // GPT-2's `query` gives all three
  Affine mlp_norm, gate, up, down;                   // and it has no gate
};

/// Buffers that checkpoints carry, and that the config already determines.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".inv_freq");
}

}  // namespace

class Decoder::Network {
 public:
  Network(DecoderConfig given, const Make& make) : config(std::move(given)) {
    const DecoderConfig& c = config;
    const Start usual{0, c.deviation};
    const auto norm = [&](const std::string& name) {
      return Affine{make(name + ".weight", {c.width}, {1, 0}),
                    c.gpt2 ? make(name + ".bias", {c.width}, {}) : Tensor{}};
    };
    // As in GPT-2, what adds to the residual stream starts smaller the more layers there are.
    const auto project = [&](const std::string& name, Int in, Int out, bool bias,
                             bool residual = false) {
      const Start start{0, c.deviation / (residual ? std::sqrt(2 * c.layers) : 1)};
      return Affine{make(name + ".weight", c.gpt2 ? Shape{in, out} : Shape{out, in}, start),
                    bias ? make(name + ".bias", {out}, {}) : Tensor{}};
    };
    tokens_ = make(c.gpt2 ? "transformer.wte.weight" : "model.embed_tokens.weight",
                   {c.vocab, c.width}, usual);
    if (c.gpt2) positions_ = make("transformer.wpe.weight", {c.positions, c.width}, usual);
    for (Int i = 0; i < c.layers; ++i) {
      const std::string at = fmt::format("{}.{}.", c.gpt2 ? "transformer.h" : "model.layers", i);
      const Int queries = c.heads * c.head_width, keys = c.key_heads * c.head_width;
      layers_.push_back(
          c.gpt2 ? Layer{norm(at + "ln_1"),
                         project(at + "attn.c_attn", c.width, 3 * c.width, true),
                         {},
                         {},
                         project(at + "attn.c_proj", c.width, c.width, true, true),
                         norm(at + "ln_2"),
                         {},
                         project(at + "mlp.c_fc", c.width, c.inner, true),
                         project(at + "mlp.c_proj", c.inner, c.width, true, true)}
                 : Layer{norm(at + "input_layernorm"),
                         project(at + "self_attn.q_proj", c.width, queries, c.qkv_bias),
                         project(at + "self_attn.k_proj", c.width, keys, c.qkv_bias),
                         project(at + "self_attn.v_proj", c.width, keys, c.qkv_bias),
                         project(at + "self_attn.o_proj", queries, c.width, c.output_bias, true),
                         norm(at + "post_attention_layernorm"),
                         project(at + "mlp.gate_proj", c.width, c.inner, c.mlp_bias),
                         project(at + "mlp.up_proj", c.width, c.inner, c.mlp_bias),
                         project(at + "mlp.down_proj", c.inner, c.width, c.mlp_bias, true)});
    }
    final_norm_ = norm(c.gpt2 ? "transformer.ln_f" : "model.norm");
    output_ = c.tied ? tokens_ : make("lm_head.weight", {c.vocab, c.width}, usual);
  }

  Head head(const Tensor& tokens) const {
    Tensor x = embedding(tokens_, tokens);
    if (config.gpt2) x = x + narrow(positions_, 0, 0, tokens.size(1));
    const Tensor turns = config.gpt2 ? Tensor{} : rotations(tokens.size(1), tokens.device());
    for (const Layer& layer : layers_) {
      x = x + attention(layer, normalize(layer.attention_norm, x), turns);
      x = x + mlp(layer, normalize(layer.mlp_norm, x));
    }
    return {normalize(final_norm_, x), output_};
  }

  const DecoderConfig config;

 private:
  Tensor normalize(const Affine& norm, const Tensor& x) const {
    return config.gpt2 ? layer_norm(x, norm.weight, norm.bias, config.eps)
                       : rms_norm(x, norm.weight, config.eps);
  }

  Tensor project(const Affine& p, const Tensor& x) const {
    return linear(x, config.gpt2 ? transpose(p.weight, 0, 1) : p.weight, p.bias);
  }

  Tensor attention(const Layer& layer, const Tensor& x, const Tensor& turns) const {
    const auto heads = [&](const Affine& p, int part) {
      // A third of GPT-2's weight at a time: slicing the product would cost more in backward.
      const auto third = [&](const Tensor& all) {
        return narrow(all, -1, part * config.width, config.width);
      };
      const Tensor y =
          project(config.gpt2 ? Affine{third(layer.query.weight), third(layer.query.bias)} : p, x);
      const Tensor split =
          view(y, {y.size(0), y.size(1), y.size(2) / config.head_width, config.head_width});
      return turns.defined() && part < 2 ? rotary(split, select(turns, 0, 0), select(turns, 0, 1))
                                         : split;
    };
    const Tensor q = heads(layer.query, 0), k = heads(layer.key, 1), v = heads(layer.value, 2);
    return project(
        layer.output,
        flatten(causal_attention(q, k, v, config.scaled ? std::nullopt : std::optional(1.0)), 2));
  }

  Tensor mlp(const Layer& layer, const Tensor& x) const {
    using Activation = DecoderConfig::Activation;
    const Activation kind = config.activation;
    const Tensor z = project(config.gpt2 ? layer.up : layer.gate, x);
    const Tensor active = kind == Activation::silu ? silu(z)
                          : kind == Activation::relu
                              ? relu(z)
                              : gelu(z, kind == Activation::gelu ? Gelu::exact : Gelu::tanh);
    return project(layer.down, config.gpt2 ? active : active * project(layer.up, x));
  }

  /// Cosines and sines, [2, time, pairs], from a table that grows as needed.
  Tensor rotations(Int time, Device device) const {
    const std::scoped_lock lock(mutex_);
    if (!table_.defined() || table_.size(1) < time || table_.device() != device) {
      std::vector<float> values;
      for (const bool sine : {false, true}) {
        for (Int t = 0; t < time; ++t) {
          for (const float frequency : config.frequencies) {
            const float angle = static_cast<float>(t) * frequency;
            values.push_back(sine ? std::sin(angle) : std::cos(angle));
          }
        }
      }
      table_ = from_vector(values, {2, time, std::ssize(config.frequencies)}).to(device);
    }
    return narrow(table_, 1, 0, time);
  }

  Tensor tokens_, positions_, output_;
  std::vector<Layer> layers_;
  Affine final_norm_;
  mutable std::mutex mutex_;
  mutable Tensor table_;
};

Decoder::Decoder() = default;
Decoder::~Decoder() = default;

Decoder::Decoder(std::string_view config_json, DType dtype, Device device) {
  const DecoderConfig config = at_place("the config", [&] { return DecoderConfig(config_json); });
  network_ = std::make_unique<Network>(
      config, [&](const std::string& name, const Shape& shape, Start start) {
        const Tensor value = start.deviation > 0
                                 ? randn(shape, DType::f32, device).mul_(start.deviation)
                                 : full(shape, start.mean, DType::f32, device);
        return register_parameter(name, value.to(dtype));
      });
}

std::unique_ptr<Decoder> Decoder::load(const std::filesystem::path& folder, DType dtype,
                                       Device device) {
  const std::filesystem::path config_path = folder / "config.json";
  const MappedFile text(config_path);
  const DecoderConfig config = at_place(config_path, [&] { return DecoderConfig(text.text()); });
  StateDict stored = load_safetensors(folder).tensors;

  std::unique_ptr<Decoder> decoder(new Decoder);
  const Make take = [&](const std::string& name, const Shape& shape, Start) {
    // A model saved without its head has no prefix.
    auto found = stored.extract(name);
    if (found.empty()) found = stored.extract(name.substr(name.find('.') + 1));
    if (found.empty()) fail("{}: the weights lack {}", folder.native(), name);
    const Tensor& value = found.mapped();
    if (!value.defined() || !is_floating(value.dtype()))
      fail("{}: {} is not in f64, f32, bf16 or f16", folder.native(), name);
    require_shape(folder.c_str(), value, name.c_str(), shape);
    return decoder->register_parameter(name, copy_of(value, dtype, device));
  };
  decoder->network_ = std::make_unique<Network>(config, take);

  for (const auto& [name, value] : stored) {
    if (is_buffer(name)) continue;
    // Some checkpoints store a tied head all the same.
    const Tensor table = decoder->parameters().front().detach();
    if (name == "lm_head.weight" && value.defined() && value.shape() == table.shape() &&
        std::ranges::count((copy_of(value, dtype, device) != table).to_vector<bool>(), true) == 0) {
      continue;
    }
    fail("{}: the weights have {}, for which the config has no place", folder.native(), name);
  }
  return decoder;
}

void Decoder::save(const std::filesystem::path& folder) const {
  make_folder(folder);
  save_safetensors(folder / "model.safetensors", {state_dict(), {{"format", "pt"}}});
  write_atomically(folder / "config.json", [&](const Append& append) {
    append(network_->config.saved_with(parameters().front().dtype()));
  });
}

std::string Decoder::config_json() const { return network_->config.json; }
Int Decoder::vocab_size() const { return network_->config.vocab; }
Int Decoder::max_positions() const { return network_->config.positions; }

Head Decoder::head(const Tensor& tokens) const {
  require_integer("Decoder", tokens, "tokens");
  if (tokens.dim() != 2) fail("Decoder: tokens must be [batch, time], not {}", tokens.shape());
  if (tokens.size(1) > max_positions()) {
    fail("Decoder: a sequence has {} tokens, but the model has {} positions", tokens.size(1),
         max_positions());
  }
  return network_->head(tokens);
}

Tensor Decoder::logits(const Tensor& tokens) const {
  const Head last = head(tokens);
  return linear(last.hidden, last.weight, {}, compute_dtype(last.hidden.dtype()));
}

}  // namespace fusel::nn
