#include <fusel/nn/models/layers/layer.h>

namespace fusel::nn {
namespace {

/// down(activation(gate(x)) · up(x)), or down(activation(up(x))) without a gate.
class Mlp : public FeedForward {
 public:
  Mlp(const Loader& l, const MlpSpec& m)
      : spec_(m),
        up_(l, l.model.names.gate_up,
            {l.hidden(), std::vector(m.gated ? 2 : 1, neurons()), m.bias}),
        down_(l, {l.model.names.down}, {neurons(), {l.hidden()}, m.bias, true}) {}

  Tensor forward(const Tensor& x, const Residual& residual) const override {
    return residual.add(down_, spec_.gated ? up_.gated(x, spec_.activation)
                                           : Units{activate(up_({x}), spec_.activation)});
  }

 private:
  Dim neurons() const { return {spec_.intermediate_size, Axis::neurons}; }

  MlpSpec spec_;
  Projection up_, down_;
};

}  // namespace

std::unique_ptr<FeedForward> make_feed_forward(const Loader& loader, const MlpSpec& spec) {
  return std::make_unique<Mlp>(loader, spec);
}

}  // namespace fusel::nn
