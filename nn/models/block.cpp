#include <fusel/autograd/grad_mode.h>
#include <fusel/nn/models/block.h>
#include <fusel/ops/activations.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/attention.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/products.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>

#include <cmath>

namespace fusel::nn {
namespace {

using Int = std::int64_t;

std::variant<LayerNorm, RMSNorm> make_norm(NormSpec spec, Int width, const std::string& name,
                                           const MakeParameter& make) {
  using Either = std::variant<LayerNorm, RMSNorm>;
  const Tensor weight = make(name + ".weight", {width}, {.mean = 1});
  if (spec.kind == NormSpec::Kind::rms)
    return Either(std::in_place_type<RMSNorm>, weight, spec.eps);
  return Either(std::in_place_type<LayerNorm>, weight, make(name + ".bias", {width}, {}), spec.eps);
}

Tensor activate(Activation kind, const Tensor& x) {
  switch (kind) {
    case Activation::gelu: return gelu(x, Gelu::exact);
    case Activation::gelu_tanh: return gelu(x, Gelu::tanh);
    case Activation::relu: return relu(x);
    case Activation::silu: return silu(x);
  }
  fail("there is no activation {}", static_cast<int>(kind));
}

using Layers = std::initializer_list<Linear*>;

/// Moves the layers' parameters end to end into one tensor, where project() need not copy them.
void pack(Layers layers) {
  const NoGrad no_grad;
  for (Tensor Linear::* const member : {&Linear::weight, &Linear::bias}) {
    std::vector<Tensor> parts;
    for (const Linear* layer : layers) parts.push_back(layer->*member);
    if (!parts[0].defined()) continue;
    const Tensor whole = cat(parts, 0);
    for (Int first = 0; Linear * layer : layers) {
      Tensor& own = layer->*member;
      own = narrow(whole, 0, first, own.size(0)).requires_grad_();
      first += own.size(0);
      layer->parameters();  // The layer lets go of the old tensor when it next lists its own.
    }
  }
}

/// The layers' results side by side.
Tensor project(const Tensor& x, Layers layers) {
  std::vector<Tensor> weights, biases;
  for (const Linear* layer : layers) {
    weights.push_back(layer->matrix());
    if (layer->bias.defined()) biases.push_back(layer->bias);
  }
  return packed_linear(x, weights, biases);
}

}  // namespace

Norm::Norm(NormSpec spec, Int width, const std::string& name, const MakeParameter& make)
    : layer_(make_norm(spec, width, name, make)) {}

Tensor Norm::operator()(const Tensor& x) const {
  return std::visit([&](const auto& layer) { return layer(x); }, layer_);
}

Module& Norm::module() {
  return std::visit([](Module& layer) -> Module& { return layer; }, layer_);
}

// Checkpoints of version 1 store the optimizer's state by position, so the order here is fixed.
Block::Block(const ModelSpec& model, const LayerSpec& layer, const MakeParameter& make)
    : spec_(layer), transposed_(model.names.transposed) {
  const WeightNames& names = model.names;
  const Int hidden = model.hidden_size;
  const auto norm = [&](const std::string& name) {
    auto made = std::make_unique<Norm>(layer.norm, hidden, name, make);
    register_module(name, made->module());
    return made;
  };
  const auto projection = [&](const std::string& name, Int in, Int out, bool bias,
                              double shrink = 1) {
    const Tensor weight = make(name + ".weight", transposed_ ? Shape{in, out} : Shape{out, in},
                               {.deviation = model.initializer_range / shrink});
    auto made =
        std::make_unique<Linear>(weight, bias ? make(name + ".bias", {out}, {}) : Tensor{},
                                 transposed_ ? Linear::Layout::in_out : Linear::Layout::out_in);
    register_module(name, *made);
    return made;
  };
  // As in GPT-2, what adds to the residual stream starts smaller the more layers there are.
  const double residual_shrink = std::sqrt(2 * model.layers.size());

  const AttentionSpec& a = layer.attention;
  const Int q_size = a.num_heads * a.head_dim, kv_size = a.num_kv_heads * a.head_dim;
  attention_norm_ = norm(names.attention_norm);
  if (names.qkv.empty()) {
    q_ = projection(names.q, hidden, q_size, a.qkv_bias);
    k_ = projection(names.k, hidden, kv_size, a.qkv_bias);
    v_ = projection(names.v, hidden, kv_size, a.qkv_bias);
    if (!transposed_) pack({q_.get(), k_.get(), v_.get()});
  } else {
    qkv_ = projection(names.qkv, hidden, q_size + 2 * kv_size, a.qkv_bias);
  }
  output_ = projection(names.output, q_size, hidden, a.output_bias, residual_shrink);

  const MlpSpec& m = layer.mlp;
  mlp_norm_ = norm(names.mlp_norm);
  if (m.gated) gate_ = projection(names.gate, hidden, m.intermediate_size, m.bias);
  up_ = projection(names.up, hidden, m.intermediate_size, m.bias);
  if (m.gated && !transposed_) pack({gate_.get(), up_.get()});
  down_ = projection(names.down, m.intermediate_size, hidden, m.bias, residual_shrink);
}

Tensor Block::operator()(const Tensor& x) const {
  const Tensor mixed =
      add_linear(x, attention((*attention_norm_)(x)), output_->matrix(), output_->bias);
  return add_linear(mixed, mlp((*mlp_norm_)(mixed)), down_->matrix(), down_->bias);
}

Tensor Block::attention(const Tensor& x) const {
  const AttentionSpec& a = spec_.attention;
  Tensor qkv = view(qkv_ ? (*qkv_)(x) : project(x, {q_.get(), k_.get(), v_.get()}),
                    {x.size(0), x.size(1), a.num_heads + 2 * a.num_kv_heads, a.head_dim});
  if (a.rope) {
    const auto [cos, sin] = a.rope->tables(x.size(1), x.device());
    qkv = rotary(qkv, cos, sin, a.num_heads + a.num_kv_heads);
  }
  return flatten(packed_attention(qkv, a.num_kv_heads, a.scale), 2);
}

Tensor Block::mlp(const Tensor& x) const {
  if (!gate_ || spec_.mlp.activation != Activation::silu) return unfused_mlp(x);
  return spec_.mlp.bias ? swiglu(project(x, {gate_.get(), up_.get()}))
                        : linear_swiglu(x, gate_->matrix(), up_->matrix());
}

Tensor Block::unfused(const Tensor& x) const {
  const Tensor mixed = x + (*output_)(unfused_attention((*attention_norm_)(x)));
  return mixed + (*down_)(unfused_mlp((*mlp_norm_)(mixed)));
}

Tensor Block::unfused_attention(const Tensor& x) const {
  const AttentionSpec& a = spec_.attention;
  // Projects to `count` heads. A packed weight is used a part at a time, from head `first`.
  const auto heads = [&](const std::unique_ptr<Linear>& own, Int first, Int count) {
    const auto part = [&](const Tensor& all, int dim) {
      return all.defined() ? narrow(all, dim, first * a.head_dim, count * a.head_dim) : all;
    };
    const Tensor y =
        own ? (*own)(x)
            : linear(x,
                     transposed_ ? transpose(part(qkv_->weight, 1), 0, 1) : part(qkv_->weight, 0),
                     part(qkv_->bias, 0));
    return view(y, {x.size(0), x.size(1), count, a.head_dim});
  };
  const auto positioned = [&](const Tensor& y) {
    if (!a.rope) return y;
    const auto [cos, sin] = a.rope->tables(x.size(1), x.device());
    return rotary(y, cos, sin);
  };
  const Tensor q = positioned(heads(q_, 0, a.num_heads));
  const Tensor k = positioned(heads(k_, a.num_heads, a.num_kv_heads));
  const Tensor v = heads(v_, a.num_heads + a.num_kv_heads, a.num_kv_heads);
  return flatten(causal_attention(q, k, v, a.scale), 2);
}

Tensor Block::unfused_mlp(const Tensor& x) const {
  const Tensor active = activate(spec_.mlp.activation, (*(gate_ ? gate_ : up_))(x));
  return gate_ ? active * (*up_)(x) : active;
}

}  // namespace fusel::nn
