#pragma once
// The two back ends of attention.

#include <fusel/ops/kernels/paged_cache.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

/// A call, once it is checked.
struct AttentionProblem {
  Device device;
  DType dtype;
  Int batch, time, heads, kv_heads, head_dim;
  double scale;
  Int window;  // It is at most `time`, which means none.
  std::vector<Int> documents;
};

/// Throws unless documents of these lengths fill the rows exactly, or there are none.
void require_documents(const char* op, const std::vector<Int>& lengths, Int batch, Int time);

/// For any dtype, device and size. Autograd sees it.
Tensor tiled_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionProblem& problem);

/// Views whose heads are contiguous, and whose tokens are evenly spaced through the whole batch.
struct Qkv {
  Tensor q, k, v;
};

/// The parts of a packed projection, [batch, time, heads + 2 · kv_heads, head_dim].
Qkv split_heads(const Tensor& qkv, Int kv_heads);

// A paged KV cache has `keys` and `values` of [blocks, kv_heads, cache_block, head_dim]. The
// indices below are contiguous i64, and are not checked. Autograd sees neither op.
inline constexpr Int cache_block = kernels::CacheLayout::block;

/// Stores each token's key and value. Its slot is its block times cache_block, plus its place
/// there.
void append_to_cache(const Tensor& keys, const Tensor& values, const Qkv& qkv, const Tensor& slots);

/// Each group of tensors is optional.
struct NormRotaryOptions {
  Int kv_heads;
  Tensor q_weight{}, k_weight{};  // of one head's size, or of all heads' for one norm over them
  double eps = 0, offset = 0;     // as in rms_norm()
  Tensor cos{}, sin{};            // as in rotary()
  Tensor keys{}, values{}, slots{};
};

/// Normalises and then turns the queries and keys of a packed projection, and appends to the cache.
/// It works in place if nothing else holds `qkv`, and backward will not need it.
Tensor norm_rotary(Tensor qkv, const NormRotaryOptions& options);

/// One query for each sequence, [sequences, 1, heads, head_dim], attends to that sequence's tokens
/// up to its position. A row of `block_table` lists the blocks that hold them.
Tensor decode_attention(const Tensor& q, const Tensor& keys, const Tensor& values,
                        const Tensor& block_table, const Tensor& positions,
                        std::optional<double> scale, std::optional<Int> window);

/// cuDNN's plans for one call. Autograd does not see it.
class FlashAttention {
 public:
  /// Null if cuDNN cannot be loaded, or has no kernel for this call.
  static std::shared_ptr<const FlashAttention> plan(const AttentionProblem& problem,
                                                    const Qkv& inputs, bool differentiable);

  virtual ~FlashAttention() = default;
  /// Fills `out`, and returns the softmax's statistics if the plan is differentiable.
  virtual Tensor forward(const Qkv& inputs, const Tensor& out) const = 0;
  /// `grads` are laid out as the inputs are, and `upstream` as `out` is.
  virtual void backward(const Qkv& inputs, const Tensor& out, const Tensor& statistics,
                        const Tensor& upstream, const Qkv& grads) const = 0;
};

/// Whether a plan's gradients are those of the general path, on random inputs of one row with these
/// strides between tokens.
bool has_right_gradients(const FlashAttention& plan, const AttentionProblem& problem, Int q_stride,
                         Int kv_stride);

/// What dlopen() gives for cuDNN, or null. Only a build with FUSEL_CUDNN defines this.
void* open_cudnn();

/// Says once why attention takes the general path though cuDNN would serve.
void warn_of_missing_cudnn(const std::string& cause);

}  // namespace fusel
