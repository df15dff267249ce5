#include <fusel/nn/models/layers/layer.h>

namespace fusel::nn {

Tensor Residual::add(const Projection& output, const Units& x) const {
  const Tensor y = norm.exists() ? output(x) : output(x, stream, scale);
  if (trace != nullptr)
    *trace = {trace->norms, &output, x.values, y, norm.exists() ? 1 : scale, !norm.exists()};
  return norm.exists() ? norm.add_to(stream, scale, y, trace) : y;
}

Layer::Layer(const Loader& l, const LayerSpec& spec)
    : mixer_norm_(l, l.model.names.attention_norm, spec.norm, l.hidden()),
      mixer_(spec.delta_net ? make_mixer(l, *spec.delta_net, spec.norm)
                            : make_mixer(l, spec.attention, spec.norm)),
      mixer_output_norm_(l, l.model.names.attention_output_norm, spec.norm, l.hidden()),
      feed_forward_norm_(l, l.model.names.mlp_norm, spec.norm, l.hidden()),
      feed_forward_(spec.experts ? make_feed_forward(l, *spec.experts, spec.mlp)
                                 : make_feed_forward(l, spec.mlp)),
      feed_forward_output_norm_(l, l.model.names.mlp_output_norm, spec.norm, l.hidden()),
      residual_scale_(l.model.residual_scale) {}

Tensor Layer::mix(const Tensor& x, const TokenBatch& batch, const LayerState* state,
                  Trace* trace) const {
  return mixer_->forward(mixer_norm_(x, trace), {x, mixer_output_norm_, residual_scale_, trace},
                         batch, state);
}

Tensor Layer::feed_forward(const Tensor& x, Trace* trace) const {
  return feed_forward_->forward(feed_forward_norm_(x, trace),
                                {x, feed_forward_output_norm_, residual_scale_, trace});
}

Tensor Layer::operator()(const Tensor& x, const TokenBatch& batch, const LayerState* state) const {
  return feed_forward(mix(x, batch, state, nullptr), nullptr);
}

Tensor Layer::half(Half which, const Tensor& x, const TokenBatch& batch, Trace* trace) const {
  return which == Half::mixer ? mix(x, batch, nullptr, trace) : feed_forward(x, trace);
}

}  // namespace fusel::nn
