#include <fusel/nn/models/layers/layer.h>

namespace fusel::nn {

Tensor Residual::add(const Projection& output, const Units& x) const {
  const Tensor y = norm.exists() ? output(x) : output(x, stream, scale);
  if (trace != nullptr)
    *trace = {trace->norms, &output, x.values, y, norm.exists() ? 1 : scale, !norm.exists()};
  return norm.exists() ? norm.add_to(stream, scale, y, trace) : y;
}

Layer::Layer(const Loader& l, const LayerSpec& spec)
    : mixer_norm_(l, l.model.names.attention_norm, l.hidden(), l.model.norm),
      mixer_(spec.delta_net ? make_mixer(l, *spec.delta_net) : make_mixer(l, spec.attention)),
      mixer_output_norm_(l, l.model.names.attention_output_norm, l.hidden(), l.model.norm),
      feed_forward_norm_(l, l.model.names.mlp_norm, l.hidden(), l.model.norm),
      feed_forward_(spec.experts ? make_feed_forward(l, *spec.experts, spec.mlp)
                                 : make_feed_forward(l, spec.mlp)),
      feed_forward_output_norm_(l, l.model.names.mlp_output_norm, l.hidden(), l.model.norm),
      residual_scale_(l.model.residual_scale) {}

Tensor Layer::half(Half which, const Tensor& x, const TokenBatch& batch, Trace* trace,
                   const LayerState* state) const {
  if (which == Half::mixer) {
    return mixer_->forward(mixer_norm_(x, trace), {x, mixer_output_norm_, residual_scale_, trace},
                           batch, state);
  }
  return feed_forward_->forward(feed_forward_norm_(x, trace),
                                {x, feed_forward_output_norm_, residual_scale_, trace});
}

}  // namespace fusel::nn
