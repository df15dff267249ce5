#include <fusel/nn/models/layers/layer.h>
#include <fusel/ops/attention.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>

namespace fusel::nn {
namespace {

/// Its state is the keys and the values, each [blocks, kv_heads, cache_block, head_dim].
class Attention : public Mixer {
 public:
  Attention(const Loader& l, const AttentionSpec& a, NormSpec norm)
      : spec_(a),
        qkv_(l, l.model.names.qkv, {l.hidden(), {queries(), keys(), keys()}, a.qkv_bias}),
        output_(l, {l.model.names.output}, {queries(), {l.hidden()}, a.output_bias, true}),
        q_norm_(l, a.qk_norm != QkNorm::none ? l.model.names.q_norm : "", norm, normed(queries())),
        k_norm_(l, a.qk_norm != QkNorm::none ? l.model.names.k_norm : "", norm, normed(keys())) {}

  LayerState make_state(Int blocks) const override {
    const Tensor like = output_.weights()[0];
    const Shape shape{blocks, spec_.num_kv_heads, cache_block, spec_.head_dim};
    return {empty(shape, like.dtype(), like.device()), empty(shape, like.dtype(), like.device())};
  }

  Tensor forward(const Tensor& x, const Residual& residual, const TokenBatch& batch,
                 const LayerState* state) const override {
    return residual.add(output_, flatten(attend(x, batch, state, residual.trace), 2));
  }

 private:
  Dim queries() const { return {spec_.num_heads * spec_.head_dim, Axis::queries}; }
  Dim keys() const { return {spec_.num_kv_heads * spec_.head_dim, Axis::keys}; }
  Dim normed(Dim all) const {
    return spec_.qk_norm == QkNorm::all_heads ? all : Dim{spec_.head_dim};
  }

  Tensor attend(const Tensor& x, const TokenBatch& batch, const LayerState* state,
                Trace* trace) const {
    const AttentionSpec& a = spec_;
    const AttentionMask mask{a.window, batch.documents};
    const auto split = [&](const Tensor& y, Int last) {
      return view(y, {x.size(0), x.size(1), extent(y, 2, y.dim()) / last, last});
    };
    const auto rotated = [&](const Tensor& y, Int heads) {
      Tensor by_head = split(y, a.head_dim);
      if (!a.rope) return by_head;
      const auto& [cos, sin] = batch.rope.at(a.rope.get());
      return rotary(by_head, cos, sin, heads);
    };
    Qkv qkv;
    if (q_norm_.exists()) {
      // A norm would have to copy its heads out of one projection, and their gradient back in.
      qkv = {rotated(q_norm_(split(qkv_(x, 0), normed(queries()).size), trace), a.num_heads),
             rotated(k_norm_(split(qkv_(x, 1), normed(keys()).size), trace), a.num_kv_heads),
             split(qkv_(x, 2), a.head_dim)};
    } else {
      const Tensor all = rotated(qkv_(x), a.num_heads + a.num_kv_heads);
      if (state == nullptr) return packed_attention(all, a.num_kv_heads, a.scale, mask);
      qkv = split_heads(all, a.num_kv_heads);
    }
    if (state != nullptr) append_to_cache(state->at(0), state->at(1), qkv, batch.slots);
    if (!batch.block_table.defined()) return causal_attention(qkv.q, qkv.k, qkv.v, a.scale, mask);
    return decode_attention(qkv.q, state->at(0), state->at(1), batch.block_table, batch.positions,
                            a.scale, a.window);
  }

  AttentionSpec spec_;
  Projection qkv_, output_;
  Norm q_norm_, k_norm_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(const Loader& loader, const AttentionSpec& spec, NormSpec norm) {
  return std::make_unique<Attention>(loader, spec, norm);
}

}  // namespace fusel::nn
