// softmax(scale · q · kᵀ) · v for one query of each sequence, over a paged bf16 cache.
//
// The time is that of reading the cache, so a warp loads a block of 16 tokens straight into the
// operands of mma.sync, with no shared memory. That works because a dot product does not mind the
// order of its terms: a lane takes whichever 16 bytes lie together. Up to 8 query heads of one key
// head share the loads. As in Flash-Decoding, several warps split a sequence's blocks, and a second
// kernel merges their results.

#include <fusel/ops/kernels/paged_cache.h>
#include <fusel/tensor/backend/cuda/mma.cuh>
#include <fusel/tensor/detail/impl.h>

namespace fusel::kernels {
namespace {

constexpr int tokens = CacheLayout::block, heads_in_warp = 8, most_splits = 32, attend_threads = 64;
using Sums = std::array<float, 4>;

struct Splits {
  float* outputs;   // [sequences, heads, count, head_dim], each normalised by itself
  float* log_sums;  // [sequences, heads, count], to base 2
  int count, warps;
};

/// The cache's unused places may hold NaN, which a probability of 0 would not hide.
__device__ Words load_if(bool wanted, Span from, Index offset) {
  const auto* at = reinterpret_cast<const uint4*>(static_cast<BFloat16*>(from.data) + offset);
  return bit_cast<Words>(wanted ? __ldcs(at) : uint4{});
}

/// A head has up to 64 · Chunks elements. The scores are q · kᵀ with a row for each head, which is
/// just the layout in which the probabilities enter vᵀ · pᵀ.
template <int Chunks>
__global__ void __launch_bounds__(attend_threads)
    attend_split(const PagedAttention args, const Splits splits) {
  wait_for_prior_grid();
  const PagedRows& rows = args.rows;
  const int size = rows.layout.head_dim, kv_heads = rows.layout.kv_heads, heads = rows.heads;
  const int group = heads / kv_heads, parts = ceil_div(group, heads_in_warp);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  int rest = blockIdx.x * (attend_threads / 32) + threadIdx.x / 32;
  if (rest >= splits.warps) return;
  const auto digit = [&](int base) { return std::exchange(rest, rest / base) % base; };
  const int skipped = digit(parts) * heads_in_warp, kv_head = digit(kv_heads),
            split = digit(splits.count);
  const Index sequence = rest;
  const int first_head = kv_head * group + skipped, own_heads = min(heads_in_warp, group - skipped);
  const int last = rows.positions[sequence], first = larger<Index>(0, last - rows.window + 1);
  const Index* table = rows.table + sequence * (rows.longest / tokens);

  Words q[2 * Chunks];
  each<2 * Chunks>([&](int c) {
    q[c] = load_if(g < own_heads && 32 * c + 8 * t < size, args.q,
                   sequence * args.q_stride + (first_head + g) * size + 32 * c + 8 * t);
  });
  const float rate = args.scale * std::numbers::log2e;
  float max = -infinity<float>(), sum = 0;
  Sums out[Chunks][4]{};  // [c][j][2h + e] is element 64c + 8g + 2j + h of head 2t + e.
  int block = first / tokens + split;
  Index number = block * tokens <= last ? table[block] : 0;
  for (; block * tokens <= last; block += splits.count) {
    const Index start = rows.layout.offset(number, 0, kv_head);
    if ((block + splits.count) * tokens <= last) number = table[block + splits.count];
    const auto seen = [&](int place) {
      return block * tokens + place >= first && block * tokens + place <= last;
    };
    const auto load = [&](Span from, int place, int element) {
      return load_if(seen(place) && element < size, from, start + (place * size + element));
    };
    const auto own_place = [&](int i) { return 2 * t + i % 2 + i / 2 * 8; };
    Words k[2][2 * Chunks], v[Chunks][4];
    each<2>([&](int h) {
      each<2 * Chunks>([&](int c) { k[h][c] = load(args.keys, 8 * h + g, 32 * c + 8 * t); });
    });
    each<Chunks>([&](int c) {
      each<4>([&](int i) { v[c][i] = load(args.values, own_place(i), 64 * c + 8 * g); });
    });

    Sums scores[2]{}, p;
    each<8 * Chunks>([&](int i) {
      const int h = i % 2, j = i & 2, c = i / 4;
      mma(scores[h], {q[c][j], 0, q[c][j + 1], 0}, k[h][c][j], k[h][c][j + 1]);
    });
    each<4>([&](int i) {
      p[i] = seen(own_place(i)) ? scores[i / 2][i % 2] * rate : -infinity<float>();
    });
    const float before = max;
    max = over_quad(larger(larger(larger(p[0], p[1]), larger(p[2], p[3])), max), Larger{});
    each<4>([&](int i) { p[i] = fast_exp2(p[i] - max); });
    const float decay = fast_exp2(before - max);
    sum = sum * decay + p[0] + p[1] + p[2] + p[3];

    const float decays[]{__shfl_sync(~0U, decay, 8 * t), __shfl_sync(~0U, decay, 8 * t + 4)};
    each<4 * Chunks>([&](int n) {
      const int c = n / 4, j = n % 4;
      Words a;  // Each word pairs one element of two tokens.
      each<4>([&](int i) {
        out[c][j][i] *= decays[i % 2];
        a[i] = __byte_perm(v[c][i & 2][j], v[c][i | 1][j], i % 2 == 0 ? 0x5410 : 0x7632);
      });
      mma(out[c][j], a, BFloat16::pair(p[0], p[1]), BFloat16::pair(p[2], p[3]));
    });
  }

  sum = over_quad(sum, Add{});
  const auto part = [&](int head) {
    return (sequence * heads + first_head + head) * splits.count + split;
  };
  if (t == 0 && g < own_heads) splits.log_sums[part(g)] = max + __log2f(sum);
  each<2>([&](int e) {
    const float total = __shfl_sync(~0U, sum, 8 * t + 4 * e), inverse = total == 0 ? 0 : 1 / total;
    each<Chunks>([&](int c) {
      float run[8];
      each<8>([&](int i) { run[i] = out[c][i / 2][i % 2 * 2 + e] * inverse; });
      if (2 * t + e < own_heads && 64 * c + 8 * g < size)
        narrow<8>(splits.outputs + part(2 * t + e) * size + 64 * c + 8 * g, run);
    });
  });
}

/// out = Σ softmax(log_sums) · outputs over the splits. A block has a head of one sequence, and a
/// thread 4 of its elements.
__global__ void merge_splits(const PagedAttention args, const Splits splits) {
  wait_for_prior_grid();
  const int size = args.rows.layout.head_dim, element = min(4 * threadIdx.x, size - 4);
  const Index first = Index{blockIdx.x} * splits.count;
  const float own =
      Warp::lane() < splits.count ? splits.log_sums[first + Warp::lane()] : -infinity<float>();
  Sums sum{}, parts[16];
  float total = 0;
  for (int start = 0; start < splits.count; start += 16) {
    each<16>([&](int i) {
      const Index part = first + min(start + i, splits.count - 1);
      widen<float, 4>(parts[i].data(), splits.outputs + part * size + element);
    });
    const float weight = fast_exp2(own - Warp::all(own, Larger{}));
    each<16>([&](int i) {
      const float factor = __shfl_sync(~0U, weight, start + i);
      each<4>([&](int k) { sum[k] += factor * parts[i][k]; });
      total += factor;
    });
  }
  each<4>([&](int k) { sum[k] /= total; });
  if (4 * threadIdx.x < size)
    narrow<4>(static_cast<BFloat16*>(args.out.data) + Index{blockIdx.x} * size + element,
              sum.data());
}

}  // namespace

void attend_on_tensor_cores(Stream stream, Index sequences, const PagedAttention& args) {
  const runtime::DeviceScope scope(stream.device());
  const auto [kv_heads, size] = args.rows.layout;
  const Index rows = sequences * args.rows.heads,
              unsplit = sequences * kv_heads * ceil_div(args.rows.heads / kv_heads, heads_in_warp);
  // An SM holds about 16 warps. A few rounds of them even out the sequences' lengths.
  const Index wanted = ceil_div(48 * runtime::gpu(stream.device()).sm_count, unsplit),
              blocks = ceil_div(std::min(args.rows.longest, args.rows.window), tokens),
              count = std::min<Index>({wanted, blocks, most_splits});
  const Storage scratch(rows * count * (size + 1) * sizeof(float), stream.device());
  auto* outputs = reinterpret_cast<float*>(scratch.data);
  const Splits splits{outputs, outputs + rows * count * size, static_cast<int>(count),
                      static_cast<int>(unsplit * count)};
  launch_clusters(stream,
                  size <= 64    ? attend_split<1>
                  : size <= 128 ? attend_split<2>
                                : attend_split<4>,
                  {ceil_div(splits.warps, attend_threads / 32), 1, attend_threads}, args, splits);
  launch_clusters(stream, merge_splits, {rows, 1, static_cast<int>(round_up(size / 4, 32))}, args,
                  splits);
}

}  // namespace fusel::kernels
