#include <fusel/nn/models/layers/layer.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/unary.h>

namespace fusel::nn {
namespace {

/// Gated DeltaNet. Its state has a place for each sequence: the convolution's last inputs, and each
/// head's matrix.
class DeltaNet : public Mixer {
 public:
  DeltaNet(const Loader& l, const DeltaHeads& h)
      : heads_(h),
        qkv_(l, {"linear_attn.in_proj_qkv"}, {l.hidden(), {{h.channels()}}, false}),
        z_(l, {"linear_attn.in_proj_z"}, {l.hidden(), {{h.values()}}, false}),
        gates_(l, {"linear_attn.in_proj_b", "linear_attn.in_proj_a"},
               {.in = l.hidden(), .outs = {{h.value_heads}, {h.value_heads}}, .exact = true}),
        output_(l, {"linear_attn.out_proj"}, {{h.values()}, {l.hidden()}, false, true}),
        norm_(l, "linear_attn.norm", {h.value_dim}, {.eps = l.model.norm.eps}),
        conv_(l.parameter("linear_attn.conv1d.weight", {{{h.channels()}}, {{1}}, {{conv_taps}}},
                          {.deviation = l.model.initializer_range})),
        log_scale_(
            l.parameter("linear_attn.A_log", {{{h.value_heads}}}, {.mean = 1.8, .deviation = 1})),
        bias_(l.parameter("linear_attn.dt_bias", {{{h.value_heads}}}, {.mean = 1})) {}

  LayerState make_state(Int /*blocks*/, Int places, DType dtype, Device device) const override {
    return {empty({places, conv_taps, heads_.channels()}, dtype, device),
            empty({places, heads_.value_heads, heads_.key_dim, heads_.value_dim},
                  compute_dtype(dtype), device)};
  }

  Tensor forward(const Tensor& x, const Residual& residual, const TokenBatch& batch,
                 const LayerState* state) const override {
    const auto kept = [&](int i) { return state != nullptr ? state->at(i) : Tensor{}; };
    const DType wide = compute_dtype(x.dtype());
    const Int count = heads_.value_heads;
    const Tensor gates = gates_({x}).to(wide),
                 log_rate = -logaddexp(0, -narrow(gates, 2, 0, count)),
                 log_decay = -exp(log_scale_.to(wide)) *
                             logaddexp(0, narrow(gates, 2, count, count) + bias_);
    const Tensor qkv = short_conv(qkv_({x}), squeeze(conv_, 1), batch.timeline, kept(0));
    const Tensor y = gated_delta_rule(qkv, log_decay, log_rate, heads_, batch.timeline, kept(1));
    return residual.add(output_, {flatten(norm_(y), 2) * silu(z_({x}))});
  }

 private:
  DeltaHeads heads_;
  Projection qkv_, z_, gates_, output_;
  Norm norm_;
  Tensor conv_, log_scale_, bias_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(const Loader& loader, const DeltaHeads& heads) {
  return std::make_unique<DeltaNet>(loader, heads);
}

}  // namespace fusel::nn
