#include <fusel/nn/models/layers/layer.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/softmax.h>
#include <fusel/ops/unary.h>

namespace fusel::nn {
namespace {

/// One projection has these maps of every expert.
Projection of_all_experts(const Loader& l, Int count, const std::vector<const char*>& maps, Dim in,
                          Dim out) {
  std::vector<std::string> names;
  for (Int expert = 0; expert < count; ++expert) {
    for (const char* map : maps) names.push_back(fmt::format("mlp.experts.{}.{}", expert, map));
  }
  return {l, names, {in, std::vector(names.size(), out), false}};
}

/// An MLP that every token takes, by a share that a gate of its own chooses.
struct SharedExpert {
  SharedExpert(const Loader& l, Dim neurons)
      : up(l, {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"},
           {l.hidden(), {neurons, neurons}, false}),
        down(l, {"mlp.shared_expert.down_proj"}, {neurons, {l.hidden()}, false}),
        gate(l, {"mlp.shared_expert_gate"}, {.in = l.hidden(), .outs = {{1}}, .exact = true}) {}

  Tensor operator()(const Tensor& x) const {
    return sigmoid(gate({x})) * down(up.gated(x, Activation::silu));
  }

  Projection up, down, gate;
};

/// Σ p[e] · mlp[e](x) over the few experts e with the highest p = softmax(router(x)).
class Experts : public FeedForward {
 public:
  Experts(const Loader& l, const ExpertsSpec& e, Dim neurons)
      : spec_(e),
        router_(l, {"mlp.gate"}, {.in = l.hidden(), .outs = {{e.count}}, .exact = true}),
        up_(of_all_experts(l, e.count, {"gate_proj", "up_proj"}, l.hidden(), neurons)),
        down_(of_all_experts(l, e.count, {"down_proj"}, neurons, l.hidden())) {
    if (e.shared_size > 0) shared_.emplace(l, Dim{e.shared_size});
  }

  Tensor forward(const Tensor& x, const Residual& residual) const override {
    const auto [p, chosen] =
        topk(softmax(router_({x}).to(compute_dtype(x.dtype())), -1), spec_.active);
    return add_experts(shared_ ? residual.stream + (*shared_)(x) : residual.stream, x, chosen,
                       spec_.normalizes ? p / sum(p, -1, true) : p, up_.stacked(), down_.stacked());
  }

 private:
  ExpertsSpec spec_;
  Projection router_, up_, down_;
  std::optional<SharedExpert> shared_;
};

}  // namespace

std::unique_ptr<FeedForward> make_feed_forward(const Loader& loader, const ExpertsSpec& spec,
                                               const MlpSpec& each) {
  return std::make_unique<Experts>(loader, spec, Dim{each.intermediate_size});
}

}  // namespace fusel::nn
