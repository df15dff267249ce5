// NormRotary of attention.h. A block has one token, and each of its threads 16 elements of a query
// or key head: two runs of 8 that RoPE turns into each other. So every element is read once.

#include <fusel/ops/kernels/attention.h>
#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {
namespace {

using Runs = std::array<float, 16>;

/// This thread's elements. Those that only fill the last warp read zeros, and write nothing.
struct OwnRuns {
  const NormRotary& args;
  int size = args.head_dim, lanes = size / 16, head = threadIdx.x / lanes;
  int pair = threadIdx.x % lanes * 8, kv_head = head - args.heads;
  bool exists = kv_head < args.kv_heads, is_key = exists && kv_head >= 0, turns = pair < args.pairs;
  int low = turns ? pair : 2 * pair, high = low + (turns ? args.pairs : 8);

  __device__ Index head_of(Index token) const {
    return (token * (args.heads + 2 * args.kv_heads) + head) * size;
  }
  __device__ Runs load(Span from, Index offset) const {
    Runs x{};
    const auto* at = static_cast<const BFloat16*>(from.data) + offset;
    if (exists) widen<float, 8>(&x[0], at + low), widen<float, 8>(&x[8], at + high);
    return x;
  }
  template <class E = BFloat16>
  __device__ void store(Span to, Index offset, const Runs& x) const {
    auto* at = static_cast<E*>(to.data) + offset;
    if (exists) narrow<8>(at + low, &x[0]), narrow<8>(at + high, &x[8]);
  }

  __device__ Runs weight() const {
    Runs w = load(is_key ? args.k_weight : args.q_weight,
                  args.over_all_heads ? (is_key ? kv_head : head) * size : 0);
    each<16>([&](int k) { w[k] += args.offset; });
    return w;
  }

  /// The cosines, and then the sines.
  __device__ Runs angles(Index token) const {
    Runs a{1, 1, 1, 1, 1, 1, 1, 1};
    const Index at = static_cast<unsigned>(token) % args.table_rows * Index{args.pairs} + pair;
    if (turns) widen<float, 8>(&a[0], args.cos + at), widen<float, 8>(&a[8], args.sin + at);
    return a;
  }

  /// The means of two terms, of which each thread has its own sums, over what one norm spans.
  __device__ Pair<float> means(Pair<float> own) const {
    int count = size;
    if (args.over_all_heads) {
      const auto mine = [&](bool of_keys) { return is_key == of_keys ? own : Pair<float>{}; };
      const Pair<float> q = ThreadBlock::all(mine(false), Add{}),
                        k = ThreadBlock::all(mine(true), Add{});
      own = is_key ? k : q;
      count *= is_key ? args.kv_heads : args.heads;
    } else {
      for (int step = lanes / 2; step > 0; step /= 2) {
        own.first += __shfl_xor_sync(~0U, own.first, step);
        own.second += __shfl_xor_sync(~0U, own.second, step);
      }
    }
    return {fast_divide<float>(own.first, count), fast_divide<float>(own.second, count)};
  }
};

__device__ Runs turned(const Runs& x, const Runs& angles, float direction) {
  Runs y;
  each<8>([&](int k) {
    y[k] = x[k] * angles[k] - x[k + 8] * direction * angles[k + 8];
    y[k + 8] = x[k + 8] * angles[k] + x[k] * direction * angles[k + 8];
  });
  return y;
}

/// y = rotate(x / σ · weight), with σ = √(mean(x²) + eps).
__global__ void __maxnreg__(64) norm_rotary_forward(const __grid_constant__ NormRotary args) {
  wait_for_prior_grid();
  const OwnRuns own{args};
  const Index token = blockIdx.x, at = own.head_of(token);
  const Index value_at = at + args.kv_heads * own.size + 2 * own.pair;  // It is only copied.
  const bool copies = own.is_key && args.out.data != args.in.data,
             stores = own.is_key && args.slots;
  const Index slot = stores ? args.slots[token] : 0;
  Runs x = own.load(args.in, at);
  using Raw = Vector<uint4, 2>;
  const auto raw = [](Span all, Index offset) -> Raw& {
    return *reinterpret_cast<Raw*>(static_cast<BFloat16*>(all.data) + offset);
  };
  const Raw value = copies || stores ? raw(args.in, value_at) : Raw{};
  if (args.q_weight) {
    const Runs weight = own.weight();
    float squares = 0;
    each<16>([&](int k) { squares += x[k] * x[k]; });
    const float inverse = rsqrtf(own.means({squares, 0}).first + args.eps);
    each<16>([&](int k) { x[k] *= inverse * weight[k]; });
  }
  x = turned(x, own.angles(token), 1);
  own.store(args.out, at, x);
  if (copies) raw(args.out, value_at) = value;
  if (!stores) return;
  const Index place = args.cache.offset_of_slot(slot, own.kv_head);
  own.store(args.keys, place, x);
  raw(args.values, place + 2 * own.pair) = value;
}

/// With g the gradient turned back, n = x / σ and u = g · weight, `out` goes from the gradient of y
/// to dx = (u - n · mean(u n)) / σ. A block takes every gridDim-th token, and sums its part of
/// dweight = Σ g · n in registers.
__global__ void __launch_bounds__(NormRotary::most_threads)
    norm_rotary_backward(const __grid_constant__ NormRotary args, Span weight_sums) {
  wait_for_prior_grid();
  const OwnRuns own{args};
  const Runs weight = args.q_weight ? own.weight() : Runs{};
  Runs weight_sum{};
  for (Index token = blockIdx.x; token < args.tokens; token += gridDim.x) {
    const Index at = own.head_of(token);
    const Runs x = args.q_weight ? own.load(args.in, at) : Runs{};
    Runs g = turned(own.load(args.out, at), own.angles(token), -1);
    if (args.q_weight) {
      Pair<float> sums{};
      each<16>([&](int k) { sums = sums + Pair<float>{x[k] * x[k], g[k] * weight[k] * x[k]}; });
      sums = own.means(sums);
      const float inverse = rsqrtf(sums.first + args.eps), along = inverse * inverse * sums.second;
      each<16>([&](int k) {
        weight_sum[k] += g[k] * x[k] * inverse;
        g[k] = (g[k] * weight[k] - x[k] * along) * inverse;
      });
    }
    own.store(args.out, at, g);
  }
  const Index row = Index{blockIdx.x} * (args.heads + args.kv_heads) + own.head;
  if (weight_sums) own.store<float>(weight_sums, row * own.size, weight_sum);
}

}  // namespace

void NormRotary::forward(Stream stream) const {
  const runtime::DeviceScope scope(stream.device());
  launch_clusters(stream, norm_rotary_forward, {tokens, 1, threads()}, *this);
}

void NormRotary::backward(Stream stream, Index slabs, Span weight_sums) const {
  const runtime::DeviceScope scope(stream.device());
  launch_clusters(stream, norm_rotary_backward, {slabs, 1, threads()}, *this, weight_sums);
}

}  // namespace fusel::kernels
