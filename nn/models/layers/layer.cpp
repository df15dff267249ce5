#include <fusel/nn/models/layers/layer.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/linear.h>

namespace fusel::nn {

Tensor Residual::add(const Projection& output, const Tensor& x) const {
  if (!norm.exists() && scale == 1) {
    const std::vector<Tensor> biases = output.biases();
    return add_linear(stream, x, output.weights()[0], biases.empty() ? Tensor{} : biases[0]);
  }
  const Tensor update = norm(output(x));
  return stream + (scale == 1 ? update : update * scale);
}

Layer::Layer(const Loader& l, const LayerSpec& spec)
    : mixer_norm_(l, l.model.names.attention_norm, spec.norm, l.model.hidden_size),
      mixer_(make_mixer(l, spec.attention, spec.norm)),
      mixer_output_norm_(l, l.model.names.attention_output_norm, spec.norm, l.model.hidden_size),
      feed_forward_norm_(l, l.model.names.mlp_norm, spec.norm, l.model.hidden_size),
      feed_forward_(make_feed_forward(l, spec.mlp)),
      feed_forward_output_norm_(l, l.model.names.mlp_output_norm, spec.norm, l.model.hidden_size),
      residual_scale_(l.model.residual_scale) {}

Tensor Layer::operator()(const Tensor& x, const TokenBatch& batch, const LayerState* state) const {
  const Tensor mixed =
      mixer_->forward(mixer_norm_(x), {x, mixer_output_norm_, residual_scale_}, batch, state);
  return feed_forward_->forward(feed_forward_norm_(mixed),
                                {mixed, feed_forward_output_norm_, residual_scale_});
}

}  // namespace fusel::nn
