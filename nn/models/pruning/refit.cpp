// The same tokens pass through both models, half a layer at a time. Each output projection of the
// pruned one is moved so that, on its own inputs, its stream comes as close to the original's as it
// can. So it makes up for its lost units, for dropped layers, and for the errors before it.

#include <fusel/nn/detail/state.h>
#include <fusel/nn/models/pruning/stages.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>

namespace fusel::nn {
namespace {

/// The D [out, units] that minimises ‖errors - units · Dᵀ‖² + ridge · Σ ‖unit‖² ‖D's column‖².
class LeastSquares {
 public:
  void add(const Tensor& units, const Tensor& errors) {
    const Tensor gram = matmul(transpose(units, 0, 1), units),
                 cross = matmul(transpose(errors, 0, 1), units);
    gram_ = tokens_ > 0 ? gram_.add_(gram) : gram;
    cross_ = tokens_ > 0 ? cross_.add_(cross) : cross;
    tokens_ += units.size(0);
  }

  /// By conjugate gradients, for all rows at once. They need only GEMMs, on any device.
  Tensor solve() const {
    const Int units = gram_.size(0);
    // The fewer tokens there are for each unit, the more the old weight is trusted.
    const double ridge = 2 * static_cast<double>(units) / static_cast<double>(tokens_);
    const auto ratio = [](const Operand& a, const Tensor& b) { return where(b > 0, a / b, 0); };
    const auto dots = [](const Tensor& a, const Tensor& b) { return sum(a * b, 1, true); };
    const Tensor scales = ratio(1, sqrt(slice(flatten(gram_), 0, 0, units * units, units + 1)));
    const Tensor cosines = gram_ * scales * unsqueeze(scales, 1);

    Tensor residual = cross_ * scales, direction = residual.clone(), x = zeros_like(residual);
    Tensor size = dots(residual, residual);
    const double enough = 1e-4 * sum(size).item<double>();
    for (int step = 0; step < 200 && sum(size).item<double>() > enough; ++step) {
      const Tensor image = matmul(direction, cosines).add_(direction, ridge),
                   length = ratio(size, dots(direction, image));
      x += length * direction;
      residual -= length * image;
      const Tensor before = std::exchange(size, dots(residual, residual));
      direction = residual + ratio(size, before) * direction;
    }
    return x * scales;
  }

 private:
  Tensor gram_, cross_;  // [units, units] and [out, units]
  Int tokens_ = 0;
};

void move_layer(const Decoder& model, std::size_t layer, Device device) {
  const std::string prefix = model.network().spec.names.layer_prefix(layer);
  std::vector<Tensor> own;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (name.starts_with(prefix)) own.push_back(parameter);
  }
  convert_all(own, device);
}

}  // namespace

void refit(const Decoder::Network& original, const Decoder& pruned, const KeptParts& kept,
           const std::vector<TokenBatch>& batches) {
  const Device device = batches[0].ids.device(), home = pruned.network().tokens.device();
  const Tensor channels = from_vector(kept.channels).to(device);
  const auto run_dropped = [&](Tensor x, const TokenBatch& batch, std::size_t next) {
    const Int end = next < kept.layers.size() ? kept.layers[next] : std::ssize(original.layers);
    for (Int i = next > 0 ? kept.layers[next - 1] + 1 : 0; i < end; ++i)
      x = (*original.layers[i])(x, batch, nullptr);
    return x;
  };
  std::vector<Tensor> wanted, streams;  // the original's and the pruned model's, for each batch
  for (const TokenBatch& batch : batches) {
    const Tensor x = original.embed(batch);
    streams.push_back(index_select(x, 2, channels));
    wanted.push_back(run_dropped(x, batch, 0));
  }

  for (std::size_t i = 0; i < kept.layers.size(); ++i) {
    const Layer& layer = *pruned.network().layers[i];
    move_layer(pruned, i, device);
    for (const Half half : halves) {
      LeastSquares fit;
      Trace trace, reference;
      for (std::size_t b = 0; b < batches.size(); ++b) {
        trace = reference = {};
        wanted[b] = original.layers[kept.layers[i]]->half(half, wanted[b], batches[b], &reference);
        if (half == Half::feed_forward) wanted[b] = run_dropped(wanted[b], batches[b], i + 1);
        layer.half(half, streams[b], batches[b], &trace);
        const Tensor target = token_rows(
            index_select(reference.result_is_stream ? wanted[b] : reference.result, 2, channels));
        const Tensor weights = inverse_norms(target);
        fit.add(token_rows(trace.units) * weights, (target - token_rows(trace.result)) * weights);
      }
      trace.output->weights()[0].add_(fit.solve(), 1 / trace.gain);
      for (std::size_t b = 0; b < batches.size(); ++b)
        streams[b] = layer.half(half, streams[b], batches[b]);
    }
    move_layer(pruned, i, home);
  }
}

}  // namespace fusel::nn
