#include <fusel/nn/models/layers/layer.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/unary.h>

namespace fusel::nn {
namespace {

/// The parameters that belong to no projection or norm.
struct LooseWeights : Module {
  LooseWeights(const Loader& l, const DeltaHeads& h) {
    const auto add = [&](const std::string& name, Tensor& member,
                         const std::vector<std::vector<Dim>>& dims, Init init) {
      member = l.parameter("linear_attn." + name, dims, init);
      register_parameter(name, &member);
    };
    add("conv1d.weight", conv, {{{h.channels()}}, {{1}}, {{conv_taps}}},
        {.deviation = l.model.initializer_range});
    add("A_log", log_scale, {{{h.value_heads}}}, {.mean = 1.8, .deviation = 1});
    add("dt_bias", bias, {{{h.value_heads}}}, {.mean = 1});
    l.owner.register_module("linear_attn", *this);
  }

  Tensor conv, log_scale, bias;
};

/// Gated DeltaNet. Its state has a place for each sequence: the convolution's last inputs, and each
/// head's matrix.
class DeltaNet : public Mixer {
 public:
  DeltaNet(const Loader& l, const DeltaHeads& h, NormSpec norm)
      : heads_(h),
        qkv_(l, {"linear_attn.in_proj_qkv"}, {l.hidden(), {{h.channels()}}, false}),
        z_(l, {"linear_attn.in_proj_z"}, {l.hidden(), {{h.values()}}, false}),
        gates_(l, {"linear_attn.in_proj_b", "linear_attn.in_proj_a"},
               {.in = l.hidden(), .outs = {{h.value_heads}, {h.value_heads}}, .exact = true}),
        output_(l, {"linear_attn.out_proj"}, {{h.values()}, {l.hidden()}, false, true}),
        norm_(l, "linear_attn.norm", {NormSpec::Kind::rms, norm.eps}, {h.value_dim}),
        loose_(l, h) {}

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
                 log_decay = -exp(loose_.log_scale.to(wide)) *
                             logaddexp(0, narrow(gates, 2, count, count) + loose_.bias);
    const Tensor qkv = short_conv(qkv_({x}), squeeze(loose_.conv, 1), batch.timeline, kept(0));
    const Tensor y = gated_delta_rule(qkv, log_decay, log_rate, heads_, batch.timeline, kept(1));
    return residual.add(output_, {flatten(norm_(y), 2) * silu(z_({x}))});
  }

 private:
  DeltaHeads heads_;
  Projection qkv_, z_, gates_, output_;
  Norm norm_;
  LooseWeights loose_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(const Loader& loader, const DeltaHeads& heads, NormSpec norm) {
  return std::make_unique<DeltaNet>(loader, heads, norm);
}

}  // namespace fusel::nn
