#include <fusel/nn/models/layers/layer.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/attention.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/unary.h>

namespace fusel::nn {
namespace {

/// Its state is the keys and the values, each [blocks, kv_heads, cache_block, head_dim].
class Attention : public Mixer {
 public:
  Attention(const Loader& l, const AttentionSpec& a)
      : spec_(a),
        qkv_(l, l.model.names.qkv,
             {l.hidden(), {queries(a.gated ? 2 : 1), keys(), keys()}, a.qkv_bias}),
        output_(l, {l.model.names.output}, {queries(), {l.hidden()}, a.output_bias, true}),
        q_norm_(norm_of(l, l.model.names.q_norm, queries())),
        k_norm_(norm_of(l, l.model.names.k_norm, keys())) {}

  LayerState make_state(Int blocks, Int /*places*/, DType dtype, Device device) const override {
    const Shape shape{blocks, spec_.num_kv_heads, cache_block, spec_.head_dim};
    return {empty(shape, dtype, device), empty(shape, dtype, device)};
  }

  Tensor forward(const Tensor& x, const Residual& residual, const TokenBatch& batch,
                 const LayerState* state) const override {
    Tensor qkv = view(qkv_({x}), {x.size(0), x.size(1), -1, spec_.head_dim}), gates;
    const Int heads = spec_.num_heads, others = 2 * spec_.num_kv_heads;
    if (spec_.gated) {
      gates = slice(qkv, 2, 1, 2 * heads, 2);
      qkv = cat({slice(qkv, 2, 0, 2 * heads, 2), narrow(qkv, 2, -others, others)}, 2);
    }
    if (batch.max_len > spec_.context)
      qkv = cat({grown(narrow(qkv, 2, 0, heads), batch), narrow(qkv, 2, -others, others)}, 2);
    const Tensor y = attend(std::move(qkv), batch, state, residual.trace);
    return residual.add(output_, {flatten(spec_.gated ? y * sigmoid(gates) : y, 2)});
  }

 private:
  Dim queries(Int each = 1) const {
    return {each * spec_.num_heads * spec_.head_dim, Axis::queries};
  }
  Dim keys() const { return {spec_.num_kv_heads * spec_.head_dim, Axis::keys}; }
  Norm norm_of(const Loader& l, const std::string& name, Dim all) const {
    const Dim width = spec_.qk_norm == QkNorm::all_heads ? all : Dim{spec_.head_dim};
    return {l, spec_.qk_norm != QkNorm::none ? name : "", width, l.model.norm};
  }

  Tensor grown(const Tensor& q, const TokenBatch& batch) const {
    const Tensor contexts = (batch.positions.to(DType::f64) / spec_.context).to(DType::i64);
    const Tensor factors = 1 + spec_.query_growth * log(1 + contexts.to(DType::f64));
    return q * unsqueeze(unsqueeze(factors.to(q.dtype()), -1), -1);
  }

  Tensor attend(Tensor qkv, const TokenBatch& batch, const LayerState* state, Trace* trace) const {
    const AttentionSpec& a = spec_;
    if (trace != nullptr && a.qk_norm == QkNorm::all_heads) {
      const Qkv parts = split_heads(qkv, a.num_kv_heads);
      trace->norms.insert(trace->norms.end(),
                          {{&q_norm_, flatten(parts.q, 2)}, {&k_norm_, flatten(parts.k, 2)}});
    }
    NormRotaryOptions o{a.num_kv_heads, q_norm_.weight, k_norm_.weight, q_norm_.spec.eps,
                        q_norm_.spec.offset};
    if (a.rope) o.cos = batch.rope.at(a.rope.get()).cos, o.sin = batch.rope.at(a.rope.get()).sin;
    if (state != nullptr) o.keys = state->at(0), o.values = state->at(1), o.slots = batch.slots;
    qkv = norm_rotary(std::move(qkv), o);
    if (!batch.block_table.defined())
      return packed_attention(qkv, a.num_kv_heads, a.scale, {a.window, batch.documents});
    return decode_attention(split_heads(qkv, a.num_kv_heads).q, o.keys, o.values, batch.block_table,
                            batch.positions, a.scale, a.window);
  }

  AttentionSpec spec_;
  Projection qkv_, output_;
  Norm q_norm_, k_norm_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(const Loader& loader, const AttentionSpec& spec) {
  return std::make_unique<Attention>(loader, spec);
}

}  // namespace fusel::nn
