#pragma once
// A decoder's layer is a mixer, which lets tokens see earlier ones, and then a feed-forward, which
// works on each token alone. Their inputs and results are [batch, time, hidden_size].

#include <fusel/nn/models/layers/weights.h>

namespace fusel::nn {

/// What a forward pass is given, in training, prefill and decoding alike. All that changes from one
/// decoding step to the next is on the device, except for `max_len`, which need only be a bound.
struct TokenBatch {
  /// Each row is one sequence from its start, or else is filled by documents of these lengths.
  static TokenBatch of_rows(const Tensor& ids, const std::vector<Int>& documents = {});

  Tensor ids;  // [batch, time]
  /// Each token's position in its sequence, and the length that its sequence has so far. Both
  /// broadcast to [batch, time].
  Tensor positions, seq_lens;
  Int max_len = 0;
  /// As in AttentionMask. They stay on the host, where cuDNN's plans are made.
  std::vector<Int> documents{};
  Tensor slots{};  // [batch, time]: in generation, where the cache is to have each token
  /// [batch, blocks]. If it is defined, each row is one more token of the sequence in these blocks.
  Tensor block_table{};
  Tensor places{};  // [batch, time]: in generation, the place of each token's sequence in a state
  // The forward pass fills these in, since many layers share them.
  std::map<const Rope*, Rope::Tables> rope{};
  Timeline timeline{};
};

/// What a mixer keeps of each sequence during generation, such as keys and values.
using LayerState = std::vector<Tensor>;

/// The stream that half a layer adds its update to.
struct Residual {
  /// stream + scale · norm(output(x)), in the GEMM's epilogue if there is no norm.
  Tensor add(const Projection& output, const Units& x) const;

  const Tensor& stream;
  const Norm& norm;
  double scale;
  Trace* trace;
};

struct Mixer {
  virtual ~Mixer() = default;
  /// An empty state for this many blocks of tokens, in as many sequences as there are places.
  virtual LayerState make_state(Int blocks, Int places, DType dtype, Device device) const = 0;
  /// `state` is null unless the model is generating. Otherwise the batch's tokens are added to it.
  virtual Tensor forward(const Tensor& x, const Residual& residual, const TokenBatch& batch,
                         const LayerState* state) const = 0;
};

struct FeedForward {
  virtual ~FeedForward() = default;
  virtual Tensor forward(const Tensor& x, const Residual& residual) const = 0;
};

// There is one for each kind of spec, in the file of that kind.
std::unique_ptr<Mixer> make_mixer(const Loader& loader, const AttentionSpec& spec);
std::unique_ptr<Mixer> make_mixer(const Loader& loader, const DeltaHeads& heads);
std::unique_ptr<FeedForward> make_feed_forward(const Loader& loader, const MlpSpec& spec);
std::unique_ptr<FeedForward> make_feed_forward(const Loader& loader, const ExpertsSpec& spec,
                                               const MlpSpec& each);

enum class Half : std::uint8_t { mixer, feed_forward };

class Layer {
 public:
  Layer(const Loader& loader, const LayerSpec& spec);

  const Mixer& mixer() const { return *mixer_; }
  Tensor operator()(const Tensor& x, const TokenBatch& batch, const LayerState* state) const {
    return half(Half::feed_forward, half(Half::mixer, x, batch, nullptr, state), batch);
  }
  /// Pruning runs one half at a time, with a trace.
  Tensor half(Half which, const Tensor& x, const TokenBatch& batch, Trace* trace = nullptr,
              const LayerState* state = nullptr) const;

 private:
  Norm mixer_norm_;
  std::unique_ptr<Mixer> mixer_;
  Norm mixer_output_norm_, feed_forward_norm_;
  std::unique_ptr<FeedForward> feed_forward_;
  Norm feed_forward_output_norm_;
  double residual_scale_;
};

}  // namespace fusel::nn
