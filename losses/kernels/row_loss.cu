// On a card the passes over a row read it from shared memory. A row of 128k logits does not fit one
// multiprocessor, and a row on each of them overflows L2, so on Hopper a cluster of blocks shares
// the row, and device memory is read once. Elsewhere, or for a row too long even for that, one
// block takes the row and fetches it a slice at a time for each pass.

#include <fusel/losses/kernels/exchange.cuh>
#include <fusel/losses/kernels/row_program.h>
#include <fusel/tensor/kernels/cluster.cuh>
#include <fusel/tensor/kernels/group.cuh>

#include <cuda_pipeline_primitives.h>

namespace fusel::kernels {
namespace {

// A warp takes 256 columns at a time, as two runs of four a lane: that coalesces in every dtype.
constexpr int warp_columns = 256;

/// How rows are spread over blocks.
struct Spread {
  int blocks;     // for a row
  int slice;      // the columns that a block holds at once; a multiple of warp_columns
  bool resident;  // whether blocks * slice covers the row
  int teacher_offset, slots_offset;  // in shared memory, where the student's slice comes first
};

__device__ std::byte* shared_memory(int offset) {
  extern __shared__ __align__(16) std::byte memory[];
  return memory + offset;
}

/// Starts to copy columns [first, first + count) of a row, with `padding` outside [0, vocab).
__device__ __noinline__ void start_copy(int offset, Span row, int first, int count, int vocab,
                                        float padding) {
  with_floats(row.data, row.dtype, [&]<class E>(const E* from) {
    constexpr int piece = 16 / sizeof(E);
    E* to = reinterpret_cast<E*>(shared_memory(offset));
    const bool aligned =
        row.stride == 1 && reinterpret_cast<std::uintptr_t>(from + first) % 16 == 0;
    for (int i = threadIdx.x * piece; i < count; i += blockDim.x * piece) {
      const int column = first + i;
      if (aligned && column >= 0 && column + piece <= vocab) {
        __pipeline_memcpy_async(to + i, from + column, 16);
        continue;
      }
      Vector<E, piece> vector;
#pragma unroll
      for (int k = 0; k < piece; ++k) {
        const bool inside = column + k >= 0 && column + k < vocab;
        vector.lanes[k] = inside ? from[(column + k) * row.stride] : convert<E>(padding);
      }
      *reinterpret_cast<Vector<E, piece>*>(to + i) = vector;
    }
  });
  __pipeline_commit();
}

/// Applies a head's bias and softcap to a slice.
template <class T>
__device__ __noinline__ void finish_slice(int offset, const Source& source, int first, int count,
                                          int vocab) {
  const Span row = Span{shared_memory(offset), source.rows.base.dtype}.at(-first);
  const int end = min(first + count, vocab);
  for (int column = max(first, 0) + threadIdx.x * 4; column < end; column += blockDim.x * 4) {
    const Tile<T, 4> tile{0, column, min(4, end - column)};
    tile.store(row, source.load(tile, row));
  }
}

__device__ void fetch(const RowLoss& args, const Spread& spread, RowId id, int first, int count) {
  constexpr float none = -infinity<float>();
  start_copy(0, args.student.rows[id], first, count, args.vocab, none);
  if (!args.dense_target()) return;
  start_copy(spread.teacher_offset, args.teacher.rows[id], first, count, args.vocab,
             args.target == Target::probs ? 0 : none);
}

template <class T>
__device__ void receive(const RowLoss& args, const Spread& spread, int first, int count) {
  __pipeline_wait_prior(0);
  __syncthreads();
  const bool student = args.student.unfinished(), teacher = args.teacher.unfinished();
  if (student) finish_slice<T>(0, args.student, first, count, args.vocab);
  if (teacher) finish_slice<T>(spread.teacher_offset, args.teacher, first, count, args.vocab);
  if (student || teacher) __syncthreads();
}

struct Hidden {
  const int* ids = nullptr;
  int count = 0;
};

__device__ void conceal(const RowLoss& args, Hidden hidden, int first, int count) {
  const Span slice{shared_memory(0), args.student.rows.base.dtype};
  for (int i = threadIdx.x; i < hidden.count; i += blockDim.x) {
    const int at = hidden.ids[i] - first;
    if (hidden.ids[i] >= 0 && at >= 0 && at < count) slice.set(at, -infinity<float>());
  }
  __syncthreads();
}

template <class T>
__device__ __noinline__ void replace_slice(const RowLoss& args, const Spread& spread, RowId id,
                                           Hidden hidden, int first, int count) {
  __syncthreads();
  fetch(args, spread, id, first, count);
  receive<T>(args, spread, first, count);
  conceal(args, hidden, first, count);
}

template <class T>
class CardTeam {
 public:
  __device__ CardTeam(const RowLoss& args, const Spread& spread, RowId id, int rank)
      : args_(args), spread_(spread), id_(id), rank_(rank) {
    // Slices start where the student's row is aligned, so an odd vocabulary costs only its ends.
    const Span row = args.student.rows[id];
    const auto address = reinterpret_cast<std::uintptr_t>(row.data);
    const int lead = (address >> (__ffs(size_of(row.dtype)) - 1)) % 8;
    begin_ = rank * spread.slice - lead;
    const int reach = max(0, args.vocab - begin_);
    end_ = begin_ + round_up(spread.resident ? min(reach, spread.slice) : reach, warp_columns);
    if (spread.resident) fetch(args, spread, id, begin_, end_ - begin_);
    exchange_.open(spread.blocks);
  }

  __device__ static Block group() { return {}; }
  __device__ bool reports() const { return rank_ == 0 && threadIdx.x == 0; }

  __device__ void await() const {
    if (spread_.resident) receive<T>(args_, spread_, begin_, end_ - begin_);
    exchange_.await_peers(spread_.blocks);
  }

  template <class F>
  __device__ static auto lead(F f) {
    using Result = decltype(f(Warp{}));
    __shared__ __align__(16) std::byte result[sizeof(Result)];
    if (threadIdx.x < 32) {
      const Result own = f(Warp{});
      if (threadIdx.x == 0) *reinterpret_cast<Result*>(result) = own;
    }
    __syncthreads();
    return *reinterpret_cast<const Result*>(result);
  }

  template <class V, class Combine, class F>
  __device__ V reduce(V identity, Combine combine, F f) {
    V total = identity;
    each_pack([&](const Pack& z, const Pack& t, int column) {
      V part = f(z[0], t[0], column);
#pragma unroll
      for (int k = 1; k < 8; ++k) part = combine(part, f(z[k], t[k], column + offset_of(k)));
      total = combine(total, part);
    });
    return exchange_.all(total, identity, combine, spread_.blocks, rank_);
  }

  template <class F>
  __device__ void write(Span to, F f, Extras<T> extras) const {
    const bool extended = extras.any();
    const bool aligned =
        reinterpret_cast<std::uintptr_t>(to.at(begin_).data) % min(16, 4 * size_of(to.dtype)) == 0;
    each_pack([&](const Pack& z, const Pack& t, int column) {
      Pack gradient;
#pragma unroll
      for (int k = 0; k < 8; ++k) gradient[k] = f(z[k], t[k]);
      if (extended) {
#pragma unroll
        for (int k = 0; k < 8; ++k) gradient[k] = extras(gradient[k], z[k]);
      }
      store(to, column, gradient, aligned);
    });
  }

  __device__ void hide(const int* ids, int count) {
    hidden_ = {ids, count};
    if (spread_.resident) conceal(args_, hidden_, begin_, end_ - begin_);
  }

  __device__ bool patch(Span to, int column, T value) const {
    const bool own = begin_ <= column && column < end_;
    if (own) to.set(column, value);
    return own;
  }

 private:
  using Pack = std::array<T, 8>;

  static constexpr int offset_of(int k) { return k % 4 + k / 4 * (warp_columns / 2); }

  __device__ static Pack load(int offset, DType dtype, int at) {
    Pack pack;
    with_floats(shared_memory(offset), dtype, [&]<class E>(const E* slice) {
#pragma unroll
      for (int k = 0; k < 8; k += 4) {
        widen<T, 4>(pack.data() + k, slice + at + offset_of(k));
      }
    });
    return pack;
  }

  __device__ void store(Span to, int column, const Pack& pack, bool aligned) const {
    if (!aligned || column < 0 || column + offset_of(7) >= args_.vocab) {
      return store_ends(to, column, args_.vocab, pack);
    }
    with_floats(to.data, to.dtype, [&]<class E>(E* row) {
#pragma unroll
      for (int k = 0; k < 8; k += 4) {
        narrow<4>(row + column + offset_of(k), pack.data() + k);
      }
    });
  }

  __device__ __noinline__ static void store_ends(Span to, int column, int vocab, Pack pack) {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int at = column + offset_of(k);
      if (at >= 0 && at < vocab) to.set(at, pack[k]);
    }
  }

  /// Calls f(z, t, first column) for each of this thread's packs. Unused loads compile away.
  template <class F>
  __device__ void each_pack(F f) const {
    for (int first = begin_; first < end_; first += spread_.slice) {
      const int count = min(spread_.slice, end_ - first);
      if (!spread_.resident) replace_slice<T>(args_, spread_, id_, hidden_, first, count);
#pragma unroll 1
      for (int at = threadIdx.x / 32 * warp_columns + Warp::lane() * 4; at < count;
           at += blockDim.x * 8) {
        f(load(0, args_.student.rows.base.dtype, at),
          load(spread_.teacher_offset, args_.teacher.rows.base.dtype, at), first + at);
      }
    }
  }

  const RowLoss& args_;
  const Spread& spread_;
  RowId id_;
  int rank_;
  int begin_, end_;  // this block's columns, padding included
  Hidden hidden_;
  Exchange<sizeof(Pair<T>)> exchange_;
};

template <class T, bool Dense>
__global__ void __launch_bounds__(most_block_threads, sizeof(T) == 4 ? 4 : 1)
    row_loss_kernel(const __grid_constant__ RowLoss args, const __grid_constant__ Spread spread) {
  const int rank = blockIdx.x % spread.blocks;
  const Task<T> task(args, args.chunk[blockIdx.x / spread.blocks]);
  if (task.weight == 0) {
    const int first = rank * spread.slice;
    const int count = spread.resident ? min(spread.slice, args.vocab - first) : args.vocab;
    return skip_row<4>(Block{}, args, task, rank == 0 && threadIdx.x == 0, first, count);
  }
  CardTeam<T> team(args, spread, task.id, rank);
  if constexpr (Dense) {
    dense_row(team, args, task);
  } else {
    sparse_row(team, args, task, Slots<T>(shared_memory(spread.slots_offset), args.stored.k));
  }
}

int tuned(const char* name, int otherwise) {  // TUNE
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

/// Slices of about 32 KiB let several blocks share a multiprocessor, so that one's arithmetic hides
/// another's wait for memory.
Spread spread_for(const RowLoss& args, Device device, Index room) {
  const Index preferred_bytes = tuned("T_KB", 33) << 10;
  const int student = size_of(args.student.rows.base.dtype);
  const int column_bytes =
      student + (args.dense_target() ? size_of(args.teacher.rows.base.dtype) : 0);
  const Index columns = args.vocab + 7;  // with the lead of a row that is not aligned
  const auto slice_of = [&](int blocks) {
    return round_up(ceil_div(columns, blocks), warp_columns);
  };

  int blocks = 1;
  // Only 8 are promised; more fit a whole card, but perhaps not a share of one.
  const int allowed =
      runtime::card(device).multiprocessors >= 128 ? tuned("T_BLOCKS", most_cluster_blocks) : 8;
  const int most = runtime::hopper_kernels(device) ? allowed : 1;
  while (blocks < most && slice_of(blocks) * column_bytes > preferred_bytes) blocks *= 2;
  const bool resident = slice_of(blocks) * column_bytes <= room;
  const auto slice = static_cast<int>(
      resident ? slice_of(blocks) : preferred_bytes / column_bytes / warp_columns * warp_columns);
  return {resident ? blocks : 1, slice, resident, slice * student, slice * column_bytes};
}

template <class T, bool Dense>
void launch_rows(Stream stream, const RowLoss& args) {
  constexpr Index static_bytes = 6 << 10;  // more than the kernel and the system take
  const Index room = shared_room(stream.device(), static_bytes);
  const Index slot_bytes = Dense ? 0 : Slots<T>::bytes(args.stored.k);
  const Spread spread = spread_for(args, stream.device(), room - slot_bytes);

  const int warps = std::clamp(spread.slice / warp_columns / 4, 1, tuned("T_WARPS", 8));
  launch_clusters<static_bytes>(
      stream, row_loss_kernel<T, Dense>,
      {args.chunk.count, spread.blocks, 32 * warps, spread.slots_offset + slot_bytes}, args,
      spread);
}

}  // namespace

void row_loss_on_card(Stream stream, const RowLoss& args) {
  const runtime::DeviceScope scope(stream.device());
  with_compute_type<RowLoss>(args.compute, [&]<class T>(T) {
    args.dense_target() ? launch_rows<T, true>(stream, args) : launch_rows<T, false>(stream, args);
  });
}

}  // namespace fusel::kernels
