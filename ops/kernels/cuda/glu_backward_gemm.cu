// The backward of z = scale · (f(a) · b) · Wᵀ down to a and b, as an epilogue of hopper_gemm.cuh:
//
//   g = scale · dz · W,   da = g b f'(a),   db = g f(a)
//
// dz is [rows, H] and W [H, size], and g never reaches memory. The GEMM needs Wᵀ, so a first kernel
// makes that. It also shuffles each 32 of its rows, so that the sums which a lane gets are 8
// neighbouring columns. A lane then moves its a and b in 16 bytes, with no shared memory.

#include <fusel/ops/kernels/activations.h>
#include <fusel/tensor/backend/cuda/hopper_gemm.cuh>
#include <fusel/tensor/backend/cuda/launch.cuh>
#include <fusel/tensor/detail/impl.h>

namespace fusel::kernels {
namespace {

using namespace hopper;
using Words = std::array<std::uint32_t, 4>;

struct Args {
  CUtensorMap weight;
  const BFloat16* both;
  BFloat16* dx;
  int size;
  float scale;
};

/// to[32n + 8j + 2t + e, h] = from[h, 32n + 8t + 2j + e]. A thread takes 8 × 8 elements.
__global__ void transpose_and_shuffle(const uint4* from, uint4* to, int height, int width) {
  wait_for_prior_grid();
  const Index i = Index{blockIdx.x} * blockDim.x + threadIdx.x, h = i % height, column = i / height;
  if (column >= width) return;
  Words in[8];
  each<8>([&](int r) { in[r] = bit_cast<Words>(from[(8 * h + r) * width + column]); });
  each<8>([&](int c) {
    Words out;
    each<4>([&](int r) {
      out[r] = __byte_perm(in[2 * r][c / 2], in[2 * r + 1][c / 2], c % 2 == 0 ? 0x5410 : 0x7632);
    });
    to[(column / 4 * 32 + c / 2 * 8 + column % 4 * 2 + c % 2) * height + h] = bit_cast<uint4>(out);
  });
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// take() only rounds g to bf16. The rest comes in 8 turns of 32 columns, spread over the next
/// tile's steps, and each turn starts the loads of the next.
template <bool Gelu>
struct GatedBackward {
  static constexpr int turns = 8;

  const Args& args;
  const GemmSizes& sizes;
  TileWriter unused;
  int spacing = max(1, sizes.steps / turns);
  int delay = __shfl_sync(~0U, threadIdx.x / 128 - 1, 0) * (spacing / 2);
  int turn = turns, row = 0, column = 0;
  Words g[turns][2]{}, a[2]{}, b[2]{};  // A lane has two rows, 8 apart.

  __device__ static WeightBox weight_box(const Args& args, int tile, int half) {
    return {args.weight, tile * 256 + half * 128};
  }

  template <class Place>
  __device__ void overlap(int step, Place place) {
    while (turn < turns && step >= min(sizes.steps - 1, turn * spacing + delay)) {
      prefetch_ahead(place);
      take_turn();
    }
  }

  /// Each turn asks L2 for the 64 columns of a or of b that come 4 turns later. A whole tile at
  /// once would stall every SM together, and leave the memory idle in between.
  template <class Place>
  __device__ void prefetch_ahead(Place place) const {
    int first_row = row, first = column - threadIdx.x % 4 * 8 + 128 - turn % 2 * 32;
    if (turn >= 4) {
      const TileCoord next = place();
      first_row = next.row + threadIdx.x % 32 / 4, first = next.tile * 256 + (turn / 2 - 2) * 64;
    }
    first += threadIdx.x % 4 * 16;
    each<2>([&](int h) {
      const Index at = (Index{first_row + 8 * h} * 2 + turn % 2) * args.size + first;
      if (first_row + 8 * h < sizes.rows && first < args.size)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(args.both + at));
    });
  }

  __device__ void before_last_wait() {}

  template <class Place>
  __device__ void take(Accumulator& acc, Place place) {
    const TileCoord own = place();
    row = own.row + threadIdx.x % 32 / 4;
    column = own.tile * 256 + threadIdx.x % 4 * 8;
    turn = 0;
    load();
    each<64>([&](int i) {
      g[i / 8][i % 2][i / 2 % 4] =
          BFloat16::pair(acc.d[2 * i] * args.scale, acc.d[2 * i + 1] * args.scale);
    });
  }

  __device__ void flush() {
    while (turn < turns) take_turn();
  }

  __device__ bool has(int half) const { return row + 8 * half < sizes.rows && column < args.size; }
  __device__ Index offset(int half) const {
    return static_cast<Index>(row + 8 * half) * (2 * args.size) + column;
  }

  __device__ void load() {
    const auto read = [](Words& to, const BFloat16* from) {
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(from));
    };
    each<2>([&](int h) {
      if (has(h)) read(a[h], args.both + offset(h)), read(b[h], args.both + offset(h) + args.size);
    });
  }

  __device__ static Pair<float> gradients(std::uint32_t g_bits, std::uint32_t a_bits,
                                          std::uint32_t b_bits) {
    const float g = __uint_as_float(g_bits), a = __uint_as_float(a_bits);
    const float gate = __fdividef(1, 1 + fast_exp(-gate_input<Gelu>(a, 1))), db = g * gate;
    return {db * __uint_as_float(b_bits) * (1 + (1 - gate) * gate_input<Gelu>(a, 3)), db * a};
  }

  __device__ void take_turn() {
    each<2>([&](int h) {
      each<4>([&](int j) {
        const std::uint32_t x = g[0][h][j], y = a[h][j], z = b[h][j], top = 0xffff0000;
        const Pair<float> low = gradients(x << 16, y << 16, z << 16),
                          high = gradients(x & top, y & top, z & top);
        a[h][j] = BFloat16::pair(low.first, high.first);
        b[h][j] = BFloat16::pair(low.second, high.second);
      });
      auto* to = reinterpret_cast<uint4*>(args.dx + offset(h));
      if (has(h)) *to = bit_cast<uint4>(a[h]), to[args.size / 8] = bit_cast<uint4>(b[h]);
    });
    column += 32;
    if (++turn < turns) load();
    // Registers cannot be indexed, so the rest move up.
    each<2 * turns - 2>([&](int i) { g[i / 2][i % 2] = g[i / 2 + 1][i % 2]; });
  }
};

#endif

template <bool Gelu>
__global__ void __launch_bounds__(gemm_threads, 1)
    glu_backward_gemm_kernel(const __grid_constant__ CUtensorMap upstream,
                             const __grid_constant__ Args args, const GemmSizes sizes) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_gemm<GatedBackward<Gelu>>(upstream, args, sizes);
#endif
}

}  // namespace

void glu_backward_gemm(Stream stream, const GluBackwardGemm& g) {
  const runtime::DeviceScope scope(stream.device());
  const Storage transposed(g.size * g.hidden_size * sizeof(BFloat16), stream.device());
  launch_clusters(
      stream, transpose_and_shuffle, {ceil_div(g.size * g.hidden_size / 64, 128), 1, 128},
      static_cast<const uint4*>(g.weight.data), reinterpret_cast<uint4*>(transposed.data),
      static_cast<int>(g.hidden_size / 8), static_cast<int>(g.size / 8));
  const Args args{map_of(transposed.data, g.size, g.hidden_size, g.hidden_size, 128),
                  static_cast<const BFloat16*>(g.both.data), static_cast<BFloat16*>(g.dx.data),
                  static_cast<int>(g.size), g.scale};
  launch_gemm(stream, g.gelu ? glu_backward_gemm_kernel<true> : glu_backward_gemm_kernel<false>,
              map_of(g.upstream.data, g.rows, g.hidden_size, g.hidden_size, 128), args, g.rows,
              g.hidden_size, ceil_div(g.size, 256));
}

}  // namespace fusel::kernels
