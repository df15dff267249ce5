// The chunked form of "Parallelizing Linear Transformers with the Delta Rule" (arXiv 2406.06484)
// and "Gated Delta Networks" (arXiv 2412.06464). A block takes one head of one document, 64 tokens
// at a time, and keeps the state S [128, 128] in its registers. So no product leaves the SM.
//
// Q and K have unit rows, γ is the running sum of log α in the chunk, and Γ[i, j] = exp(γi - γj)
// for j ≤ i and else 0. A vector before a matrix scales its rows, and w = exp(γ[last] - γ).
//
//   T = (I + β (Γ ⊙ K Kᵀ) below the diagonal)⁻¹      U = T β (V - e^γ K S)
//   O = (e^γ Q S + (Γ ⊙ Q Kᵀ) U) / √128              S' = e^γ[last] S + Kᵀ w U

#include <fusel/ops/kernels/delta_rule.h>
#include <fusel/tensor/backend/cuda/mma.cuh>

namespace fusel::kernels {
namespace {

constexpr int size = ChunkedDeltaRule::size, chunk = ChunkedDeltaRule::chunk, threads = 256;
constexpr float query_scale = 0.08838834765F;

using Tokens = SharedMatrix<chunk, size>;
using Square = SharedMatrix<chunk, chunk>;
using TokenSums = BlockSums<chunk, size>;
using SquareSums = BlockSums<chunk, chunk>;
using Dots = float[chunk][4];

template <class Shared>
__device__ Shared& shared() {
  static_assert(sizeof(Shared) <= ChunkedDeltaRule::shared_bytes);
  extern __shared__ __align__(16) std::byte memory[];
  return *reinterpret_cast<Shared*>(memory);
}

__device__ float total(const float (&parts)[4]) {
  return parts[0] + parts[1] + parts[2] + parts[3];
}

/// The sum over this lane and the lower ones.
__device__ float running_sum(float x) {
  for (int step = 1; step < 32; step *= 2) {
    const float lower = __shfl_up_sync(~0U, x, step);
    x += Warp::lane() >= step ? lower : 0;
  }
  return x;
}

/// One head's rows of a tensor, from a chunk's first token on.
template <class E>
struct HeadRows {
  E* first;
  Index stride;

  __device__ E* operator[](int row) const { return first + row * stride; }
};

/// A matrix on its way to shared memory. Several are made before any is stored, so that their loads
/// are in flight together.
template <int Rows, int Cols>
class Fetched {
  static constexpr int lanes = Cols / 8, at_once = threads / lanes, turns = Rows / at_once;

 public:
  /// The rows past `count` are zero.
  template <class E>
  __device__ Fetched(HeadRows<E> from, int count) {
    each<turns>([&](int i) {
      runs_[i] = row(i) < count ? *reinterpret_cast<const uint4*>(from[row(i)] + col()) : uint4{};
    });
  }

  __device__ void store(SharedMatrix<Rows, Cols>& to) const {
    each<turns>([&](int i) { *reinterpret_cast<uint4*>(&to.at[row(i)][col()]) = runs_[i]; });
  }

  __device__ void store_unit_rows(SharedMatrix<Rows, Cols>& to, float* inverse_norms) const {
    each<turns>([&](int i) {
      float x[8], squares = 0;
      widen<float, 8>(x, reinterpret_cast<const BFloat16*>(runs_ + i));
      each<8>([&](int k) { squares += x[k] * x[k]; });
      for (int step = lanes / 2; step > 0; step /= 2)
        squares += __shfl_xor_sync(~0U, squares, step);
      const float inverse = rsqrtf(squares + 1e-6F);
      each<8>([&](int k) { x[k] *= inverse; });
      narrow<8>(&to.at[row(i)][col()], x);
      if (col() == 0) inverse_norms[row(i)] = inverse;
    });
  }

 private:
  __device__ static int row(int i) { return i * at_once + threadIdx.x / lanes; }
  __device__ static int col() { return threadIdx.x % lanes * 8; }

  uint4 runs_[turns];
};

/// This block's head, and the tokens of its document that it has come to.
struct Place {
  const ChunkedDeltaRule& args;
  int head = blockIdx.x % args.heads, document = blockIdx.x / args.heads;
  Index start = start_of(document), end = start_of(document + 1), first = start;

  __device__ Index start_of(int i) const { return args.starts ? args.starts[i] : i * args.length; }
  __device__ int count() const { return static_cast<int>(smaller<Index>(chunk, end - first)); }

  /// In a tensor of [tokens, parts, heads, width].
  template <class E>
  __device__ HeadRows<E> rows(E* all, int width, int part = 0, int parts = 1) const {
    return {all + ((first * parts + part) * args.heads + head) * width, parts * args.heads * width};
  }
  /// The queries, the keys or the values.
  __device__ HeadRows<const BFloat16> input(int part) const {
    const int all = 2 * args.key_heads + args.heads,
              own = part * args.key_heads + (part < 2 ? head * args.key_heads / args.heads : head);
    return {args.qkv + (first * all + own) * size, all * size};
  }
  template <class E>
  __device__ HeadRows<E> state(E* all, Index number) const {
    return {all + (number * args.heads + head) * size * size, size};
  }

  template <int Cols, class F>
  __device__ void write(BlockSums<chunk, Cols>& sums, HeadRows<BFloat16> to, F factor_of) const {
    sums.each_pair([&, rows = count()](int row, int col, float a, float b) {
      if (row < rows) store_pair(to[row] + col, a * factor_of(row), b * factor_of(row));
    });
  }
};

/// What forward and backward both hold of a chunk.
struct Chunk {
  Tokens q, k;
  SharedMatrix<size, size> s;
  Square p, inverse_t;  // Γ ⊙ Q Kᵀ, and Tᵀ
  float inverse_norms[2][chunk], gamma[chunk], decay[chunk], w[chunk], beta[chunk];

  /// It loads Q, K and the gates, of which each lane of the first warp takes two.
  __device__ void load(const Place& at) {
    const Fetched<chunk, size> queries(at.input(0), at.count()), keys(at.input(1), at.count());
    if (const int row = 2 * threadIdx.x; row < chunk) {
      const auto gate = [&](const float* all, int i) {
        return row + i < at.count() ? *at.rows(all, 1)[row + i] : 0;
      };
      const float second = gate(at.args.log_decay, 1);
      each<2>([&](int i) { beta[row + i] = fast_exp(gate(at.args.log_rate, i)); });
      const float sum = running_sum(gate(at.args.log_decay, 0) + second),
                  last = __shfl_sync(~0U, sum, 31);
      each<2>([&](int i) {
        gamma[row + i] = i == 0 ? sum - second : sum;
        decay[row + i] = fast_exp(gamma[row + i]);
        w[row + i] = fast_exp(last - gamma[row + i]);
      });
    }
    queries.store_unit_rows(q, inverse_norms[0]);
    keys.store_unit_rows(k, inverse_norms[1]);
  }

  /// Γ ⊙ a bᵀ
  __device__ SquareSums decayed(const Tokens& a, const Tokens& b) const {
    return SquareSums{}.add(*a, b.t()).map(
        [&](int i, int j, float x) { return j <= i ? x * fast_exp(gamma[i] - gamma[j]) : 0; });
  }
};

struct ForwardChunk : Chunk {
  Tokens u;                                     // V at first
  alignas(16) float lower_t[chunk][chunk + 4];  // (T⁻¹ - I)ᵀ

  /// Forward substitution in f32. Four lanes share a column of T, in runs of four rows.
  __device__ void invert(const Place& at) {
    const int column = threadIdx.x / 4, run = threadIdx.x % 4 * 4;
    float t[chunk / 4];
    each<chunk / 4>([&](int i) { t[i] = i / 4 * 16 + run + i % 4 == column ? 1 : 0; });
    each<chunk - 1>([&](int row) {
      const float known = __shfl_sync(~0U, t[row / 16 * 4 + row % 4], row / 4 % 4, 4);
      each<chunk / 16>([&](int i) {
        if (i < row / 16) return;
        float below[4];
        widen<float, 4>(below, &lower_t[row][16 * i + run]);
        each<4>([&](int e) { t[4 * i + e] -= below[e] * known; });
      });
    });
    each<chunk / 16>([&](int i) {
      narrow<4>(&inverse_t.at[column][16 * i + run], t + 4 * i);
      if (at.args.inverses && column < at.count())
        narrow<4>(at.rows(at.args.inverses, chunk)[column] + 16 * i + run, t + 4 * i);
    });
  }
};

__global__ void __launch_bounds__(threads, 1)
    delta_rule_forward(const __grid_constant__ ChunkedDeltaRule args) {
  wait_for_prior_grid();
  auto& c = shared<ForwardChunk>();
  Place at{args};
  BlockSums<size, size> state;
  const auto with_kept_state = [&](auto f) {
    const HeadRows<float> kept = at.state(args.states, args.places[at.start]);
    state.each_pair([&](int row, int col, float& a, float& b) {
      f(*reinterpret_cast<float2*>(kept[row] + col), a, b);
    });
  };
  if (args.states && args.positions[at.start] > 0)
    with_kept_state([](float2 kept, float& a, float& b) { a = kept.x, b = kept.y; });

  for (; at.first < at.end; at.first += chunk) {
    const Fetched<chunk, size> values(at.input(2), at.count());
    __syncthreads();
    state.store(c.s);
    c.load(at);
    values.store(c.u);
    if (args.chunk_states && at.first > at.start) {
      state.each_pair([to = at.state(args.chunk_states, at.first / chunk)](
                          int row, int col, float a, float b) { store_pair(to[row] + col, a, b); });
    }
    __syncthreads();

    c.decayed(c.q, c.k).store(c.p);
    c.decayed(c.k, c.k).map(
        [&](int i, int j, float x) { return c.lower_t[j][i] = j < i ? c.beta[i] * x : 0; });
    TokenSums{}.add(*c.k, *c.s).each_pair([&](int i, int col, float a, float b) {
      const float2 v = load_pair(&c.u.at[i][col]);
      store_pair(&c.u.at[i][col], c.beta[i] * (v.x - c.decay[i] * a),
                 c.beta[i] * (v.y - c.decay[i] * b));
    });
    TokenSums out;
    out.add(*c.q, *c.s).map([&](int i, int, float x) { return c.decay[i] * x; });
    __syncthreads();
    c.invert(at);
    __syncthreads();

    TokenSums u;
    u.add(c.inverse_t.t(), *c.u);
    if (args.deltas) at.write(u, at.rows(args.deltas, size), [](int) { return 1.F; });
    __syncthreads();
    u.store(c.u);
    Tokens& wu = c.q;
    u.map([&](int i, int, float x) { return c.w[i] * x; }).store(wu);
    __syncthreads();
    at.write(out.add(*c.p, *c.u), at.rows(args.out, size), [](int) { return query_scale; });
    state.map([all = c.decay[chunk - 1]](int, int, float x) { return all * x; }).add(c.k.t(), *wu);
  }
  if (args.states) with_kept_state([](float2& kept, float a, float b) { kept = {a, b}; });
}

struct BackwardChunk : Chunk {
  Tokens upstream, u, work;
  // Each row's dot products with K, Q or U, as the kernel's comment names them.
  Dots carried, written, of_k, of_q, of_u;
  float of_state[threads / 32];

  /// The first warp sums dγ from each token to the chunk's end.
  __device__ void write_gates(const Place& at, const ChunkedDeltaRule::Gradients& to) const {
    const int row = chunk - 2 - 2 * threadIdx.x;
    if (row < 0) return;
    const auto of_gamma = [&](int i) {
      return total(of_q[i]) + total(of_k[i]) - 2 * total(written[i]);
    };
    const float kept = threadIdx.x < threads / 32 ? decay[chunk - 1] * of_state[threadIdx.x] : 0,
                sum = Warp::all(kept + total(carried[row]) + total(carried[row + 1]), Add{}) +
                      running_sum(of_gamma(row) + of_gamma(row + 1));
    each<2>([&](int i) {
      if (row + i >= at.count()) return;
      *at.rows(to.log_decay, 1)[row + i] = query_scale * (i == 0 ? sum : sum - of_gamma(row));
      *at.rows(to.log_rate, 1)[row + i] = query_scale * total(of_u[row + i]);
    });
  }
};

/// The chunks go from the last to the first, with dS in registers. All is linear in dO, so the
/// factor 1 / √128 comes last.
///
///   dB = Tᵀ ((Γ ⊙ Q Kᵀ)ᵀ dO + w K dS')      dV = β dB      d log β = dB · U
///   G = Γ ⊙ dO Uᵀ,   M = -(Γ ⊙ dV Uᵀ) below the diagonal
///   dQ = e^γ dO Sᵀ + G K
///   dK = w U dS'ᵀ (carried) + Gᵀ Q + Mᵀ K (with that, written) + M K - e^γ dV Sᵀ (read)
///   dS = e^γ[last] dS' + Qᵀ e^γ dO - Kᵀ e^γ dV
///
/// A query, and a key that reads, come with e^γ, and a key that writes with e^-γ. So
/// dγ = Q · dQ + K · read - K · written, and γ[last] also gets S' · dS'.
__global__ void __launch_bounds__(threads, 1)
    delta_rule_backward(const __grid_constant__ ChunkedDeltaRule args,
                        const ChunkedDeltaRule::Gradients to) {
  wait_for_prior_grid();
  auto& c = shared<BackwardChunk>();
  Place at{args};
  BlockSums<size, size> ds;
  const auto times_w = [&](int i, int, float x) { return c.w[i] * x; };
  for (at.first += (at.end - at.start - 1) / chunk * chunk; at.first >= at.start;
       at.first -= chunk) {
    const Fetched<chunk, size> upstream(at.rows(args.out, size), at.count()),
        deltas(at.rows(args.deltas, size), at.count());
    const Fetched<chunk, chunk> inverse(at.rows(args.inverses, chunk), at.count());
    __syncthreads();
    ds.store(c.s);
    c.load(at);
    upstream.store(c.upstream), deltas.store(c.u), inverse.store(c.inverse_t);
    __syncthreads();

    const Fetched<size, size> state(at.state(args.chunk_states, at.first / chunk),
                                    at.first > at.start ? size : 0);
    c.decayed(c.q, c.k).store(c.p);
    TokenSums du, dk;
    du.add(*c.k, *c.s).map(times_w);
    dk.add(*c.u, c.s.t()).map(times_w).dot_rows(c.k, c.carried);
    __syncthreads();
    state.store(c.s);
    du.add(c.p.t(), *c.upstream).store(c.work);
    __syncthreads();

    Square &g = c.p, &m = c.inverse_t;
    TokenSums dv;
    dv.add(*c.inverse_t, *c.work).dot_rows(c.u, c.of_u);
    dv.map([&](int i, int, float x) { return c.beta[i] * x; });
    at.write(dv, at.rows(to.dqkv, size, 2, 3), [](int) { return query_scale; });
    c.decayed(c.upstream, c.u).store(g);
    float along = 0;
    ds.each_pair([&](int row, int col, float a, float b) {
      const float2 s = load_pair(&c.s.at[row][col]);
      along += a * s.x + b * s.y;
    });
    along = Warp::all(along, Add{});
    if (Warp::lane() == 0) c.of_state[threadIdx.x / 32] = along;
    __syncthreads();
    dv.store(c.work);
    __syncthreads();
    c.decayed(c.work, c.u).map([](int i, int j, float x) { return j < i ? -x : 0; }).store(m);
    __syncthreads();

    // From here on, `work` is -e^γ dV and `upstream` is e^γ dO.
    dv.each_pair([&](int i, int col, float a, float b) {
      const float2 o = load_pair(&c.upstream.at[i][col]);
      store_pair(&c.upstream.at[i][col], c.decay[i] * o.x, c.decay[i] * o.y);
      store_pair(&c.work.at[i][col], -c.decay[i] * a, -c.decay[i] * b);
    });
    dk.add(g.t(), *c.q).add(m.t(), *c.k).dot_rows(c.k, c.written);
    __syncthreads();
    dk.add(*m, *c.k).add(*c.work, c.s.t()).dot_rows(c.k, c.of_k);
    TokenSums dq;
    dq.add(*c.upstream, c.s.t()).add(*g, *c.k).dot_rows(c.q, c.of_q);
    ds.map([all = c.decay[chunk - 1]](int, int, float x) { return all * x; });
    ds.add(c.q.t(), *c.upstream).add(c.k.t(), *c.work);
    __syncthreads();

    // A unit row passes on only the part of its gradient that lies across it.
    const auto write_across = [&](TokenSums& d, const Tokens& unit, const Dots& dots, int part) {
      d.each_pair([&](int i, int col, float& a, float& b) {
        const float2 x = load_pair(&unit.at[i][col]);
        a -= x.x * total(dots[i]), b -= x.y * total(dots[i]);
      });
      at.write(d, at.rows(to.dqkv, size, part, 3),
               [&](int i) { return query_scale * c.inverse_norms[part][i]; });
    };
    write_across(dq, c.q, c.of_q, 0);
    write_across(dk, c.k, c.of_k, 1);
    c.write_gates(at, to);
  }
}

}  // namespace

void ChunkedDeltaRule::forward(Stream stream) const {
  const runtime::DeviceScope scope(stream.device());
  launch_clusters(stream, delta_rule_forward, {documents * heads, 1, threads, sizeof(ForwardChunk)},
                  *this);
}

void ChunkedDeltaRule::backward(Stream stream, Gradients gradients) const {
  const runtime::DeviceScope scope(stream.device());
  launch_clusters(stream, delta_rule_backward,
                  {documents * heads, 1, threads, sizeof(BackwardChunk)}, *this, gradients);
}

}  // namespace fusel::kernels
