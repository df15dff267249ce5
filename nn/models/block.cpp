#include <fusel/autograd/grad_mode.h>
#include <fusel/nn/models/block.h>
#include <fusel/ops/activations.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/attention.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/norm.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>

#include <cmath>

namespace fusel::nn {
namespace {

using Int = std::int64_t;

std::variant<LayerNorm, RMSNorm> make_norm(NormSpec spec, Int width, const std::string& name,
                                           const MakeParameter& make) {
  using Either = std::variant<LayerNorm, RMSNorm>;
  const Tensor weight = make(name + ".weight", {width},
                             {.mean = spec.kind == NormSpec::Kind::rms_plus_one ? 0.0 : 1.0});
  if (spec.kind != NormSpec::Kind::layer)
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

Tensor normalized(const std::unique_ptr<Norm>& norm, const Tensor& x) {
  return norm ? (*norm)(x) : x;
}

}  // namespace

Norm::Norm(NormSpec spec, Int width, const std::string& name, const MakeParameter& make)
    : layer_(make_norm(spec, width, name, make)),
      plus_one_(spec.kind == NormSpec::Kind::rms_plus_one) {}

Tensor Norm::operator()(const Tensor& x) const {
  if (plus_one_) {
    // In 16 bits, adding 1 would round a small weight away.
    const auto& norm = std::get<RMSNorm>(layer_);
    return rms_norm(x, norm.weight.to(compute_dtype(x.dtype())) + 1, norm.eps);
  }
  return std::visit([&](const auto& layer) { return layer(x); }, layer_);
}

Module& Norm::module() {
  return std::visit([](Module& layer) -> Module& { return layer; }, layer_);
}

// Checkpoints of version 1 store the optimizer's state by position, so the order here is fixed.
Block::Block(const ModelSpec& model, const LayerSpec& layer, const MakeParameter& make)
    : spec_(layer), transposed_(model.names.transposed), residual_scale_(model.residual_scale) {
  const WeightNames& names = model.names;
  const Int hidden = model.hidden_size;
  const auto norm = [&](const std::string& name, Int width) {
    if (name.empty()) return OptionalNorm();
    auto made = std::make_unique<Norm>(layer.norm, width, name, make);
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
  attention_norm_ = norm(names.attention_norm, hidden);
  if (names.qkv.empty()) {
    q_ = projection(names.q, hidden, q_size, a.qkv_bias);
    k_ = projection(names.k, hidden, kv_size, a.qkv_bias);
    v_ = projection(names.v, hidden, kv_size, a.qkv_bias);
    if (!transposed_) pack({q_.get(), k_.get(), v_.get()});
  } else {
    qkv_ = projection(names.qkv, hidden, q_size + 2 * kv_size, a.qkv_bias);
  }
  output_ = projection(names.output, q_size, hidden, a.output_bias, residual_shrink);
  if (a.qk_norm != QkNorm::none) {
    q_norm_ = norm(names.q_norm, a.qk_norm == QkNorm::each_head ? a.head_dim : q_size);
    k_norm_ = norm(names.k_norm, a.qk_norm == QkNorm::each_head ? a.head_dim : kv_size);
  }
  attention_output_norm_ = norm(names.attention_output_norm, hidden);

  const MlpSpec& m = layer.mlp;
  mlp_norm_ = norm(names.mlp_norm, hidden);
  if (names.gate_up.empty()) {
    if (m.gated) gate_ = projection(names.gate, hidden, m.intermediate_size, m.bias);
    up_ = projection(names.up, hidden, m.intermediate_size, m.bias);
    if (m.gated && !transposed_) pack({gate_.get(), up_.get()});
  } else {
    gate_up_ = projection(names.gate_up, hidden, 2 * m.intermediate_size, m.bias);
  }
  down_ = projection(names.down, m.intermediate_size, hidden, m.bias, residual_shrink);
  mlp_output_norm_ = norm(names.mlp_output_norm, hidden);
}

Tensor Block::operator()(const Tensor& x, const Pass& pass, KvCache* cache) const {
  const Tensor mixed = add(x, *output_, attention_output_norm_,
                           attention(normalized(attention_norm_, x), pass, cache), pass.fused);
  return add(mixed, *down_, mlp_output_norm_, mlp(normalized(mlp_norm_, mixed), pass.fused),
             pass.fused);
}

Tensor Block::add(const Tensor& residual, const Linear& projection, const OptionalNorm& norm,
                  const Tensor& x, bool fused) const {
  if (fused && !norm && residual_scale_ == 1)
    return add_linear(residual, x, projection.matrix(), projection.bias);
  const Tensor update = normalized(norm, projection(x));
  return residual + (residual_scale_ == 1 ? update : update * residual_scale_);
}

Tensor Block::attention(const Tensor& x, const Pass& pass, KvCache* cache) const {
  const AttentionSpec& a = spec_.attention;
  const AttentionMask mask{a.window, pass.documents};
  const auto positioned = [&](const Tensor& y, Int heads) {
    if (!a.rope) return y;
    const auto& [cos, sin] = pass.rope.at(a.rope.get());
    return rotary(y, cos, sin, heads);
  };
  Qkv apart;
  // A norm would have to copy its heads out of a packed projection, and their gradient back in.
  if (pass.fused && !q_norm_) {
    const Int keys = a.num_heads, values = keys + a.num_kv_heads;
    const Tensor qkv =
        positioned(view(qkv_ ? (*qkv_)(x) : project(x, {q_.get(), k_.get(), v_.get()}),
                        {x.size(0), x.size(1), values + a.num_kv_heads, a.head_dim}),
                   values);
    if (cache == nullptr) return flatten(packed_attention(qkv, a.num_kv_heads, a.scale, mask), 2);
    apart = {slice(qkv, 2, 0, keys), slice(qkv, 2, keys, values),
             narrow(qkv, 2, values, a.num_kv_heads)};
  } else {
    apart = project_apart(x);
    apart.q = positioned(apart.q, a.num_heads);
    apart.k = positioned(apart.k, a.num_kv_heads);
  }
  return flatten(cache != nullptr ? cache->attend(apart, a.scale, mask)
                                  : causal_attention(apart.q, apart.k, apart.v, a.scale, mask),
                 2);
}

Qkv Block::project_apart(const Tensor& x) const {
  const AttentionSpec& a = spec_.attention;
  // Projects to `count` heads. A packed weight is used a part at a time, from head `first`.
  const auto heads = [&](const std::unique_ptr<Linear>& own, const OptionalNorm& norm, Int first,
                         Int count) {
    const auto part = [&](const Tensor& all, int dim) {
      return all.defined() ? narrow(all, dim, first * a.head_dim, count * a.head_dim) : all;
    };
    const Tensor y =
        own ? (*own)(x)
            : linear(x,
                     transposed_ ? transpose(part(qkv_->weight, 1), 0, 1) : part(qkv_->weight, 0),
                     part(qkv_->bias, 0));
    const Shape shape{x.size(0), x.size(1), count, a.head_dim};
    return a.qk_norm == QkNorm::all_heads ? view(normalized(norm, y), shape)
                                          : normalized(norm, view(y, shape));
  };
  return {heads(q_, q_norm_, 0, a.num_heads), heads(k_, k_norm_, a.num_heads, a.num_kv_heads),
          heads(v_, nullptr, a.num_heads + a.num_kv_heads, a.num_kv_heads)};
}

Tensor Block::mlp(const Tensor& x, bool fused) const {
  const MlpSpec& m = spec_.mlp;
  const bool is_swiglu = fused && m.gated && m.activation == Activation::silu;
  if (gate_up_) {
    const Tensor both = (*gate_up_)(x);
    const auto half = [&](Int i) {
      return narrow(both, 2, i * m.intermediate_size, m.intermediate_size);
    };
    return is_swiglu ? swiglu(both) : activate(m.activation, half(0)) * half(1);
  }
  if (is_swiglu) {
    return m.bias ? swiglu(project(x, {gate_.get(), up_.get()}))
                  : linear_swiglu(x, gate_->matrix(), up_->matrix());
  }
  const Tensor active = activate(m.activation, (*(gate_ ? gate_ : up_))(x));
  return gate_ ? active * (*up_)(x) : active;
}

}  // namespace fusel::nn
