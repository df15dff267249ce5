// On a card the passes over a row read it from shared memory. A row of 128k logits does not fit one
// multiprocessor, and a row on each of them overflows L2, so on Hopper a cluster of blocks shares
// the row, and device memory is read once. Elsewhere, for a row too long even for that, or if there
// is only one pass, one block takes the row and fetches it a slice at a time for each pass.

#include <fusel/losses/kernels/exchange.cuh>
#include <fusel/losses/kernels/row_program.h>
#include <fusel/losses/kernels/slices.cuh>
#include <fusel/tensor/kernels/cluster.cuh>
#include <fusel/tensor/kernels/group.cuh>

namespace fusel::kernels {
namespace {

/// A thread's columns at a time, as runs of four: that coalesces in every dtype. A sparse loss does
/// little with each, so it takes more.
template <class T, bool Dense>
constexpr int pack_width = sizeof(T) == 8 ? 4
                           : Dense        ? 8
                                          : 16;

template <class T, int Width>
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
    end_ = begin_ + round_up(spread.resident ? min(reach, spread.slice) : reach, 32 * Width);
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

  __device__ static int column(Tile<T, Width> tile, int k) { return tile.first + offset_of(k); }

  template <class V, class Combine, class F>
  __device__ V gather(V identity, Combine combine, F f) {
    V total = identity;
    each_pack([&](const Pack& z, const Pack& t, int column) {
      total = f(total, Tile<T, Width>{0, column, Width}, z.data(), t.data());
    });
    return exchange_.all(total, identity, combine, spread_.blocks, rank_);
  }

  /// The slopes take the teacher's place, if it stays on the chip and has their size.
  template <class F>
  __device__ Pair<T> keep_slopes(F f) {
    Pair<T> total{};
    each_pack([&](const Pack& z, Pack t, int column) {
      Pair<T> part{};
#pragma unroll
      for (int k = 0; k < Width; ++k) {
        const Term<T> term = f(z[k], t[k]);
        part = k == 0 ? Pair<T>{term.value, term.slope} : part + Pair<T>{term.value, term.slope};
        t[k] = term.slope;
      }
      total = total + part;
      if (keeps())
        put(reinterpret_cast<T*>(shared_memory(spread_.teacher_offset)), column - begin_, t);
    });
    return exchange_.all(total, Pair<T>{}, Add{}, spread_.blocks, rank_);
  }

  template <class Slope, class F>
  __device__ void write(Span to, Slope slope, F f, Extras<T> extras) const {
    const bool extended = extras.any();
    const bool aligned =
        reinterpret_cast<std::uintptr_t>(to.at(begin_).data) % min(16, 4 * size_of(to.dtype)) == 0;
    each_pack([&](const Pack& z, Pack pack, int column) {
      const Tile<T, Width> tile{0, column, Width};
      if (!keeps()) tile.each([&](int k) { pack[k] = slope(z[k], pack[k]); });
      tile.each([&](int k) { pack[k] = f(z[k], pack[k]); });
      if (extended) tile.each([&](int k) { pack[k] = extras(pack[k], z[k]); });
      if (aligned && column >= 0 && column + offset_of(Width - 1) < args_.vocab) {
        with_floats(to.data, to.dtype, [&](auto* row) { put(row, column, pack); });
      } else {
        store_ends(to, column, args_.vocab, pack);
      }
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
  using Pack = std::array<T, Width>;

  static constexpr int offset_of(int k) { return k % 4 + k / 4 * 128; }

  __device__ bool keeps() const {
    return spread_.resident && args_.teacher.rows.base.dtype == dtype_of<T>();
  }

  __device__ static Pack load(int offset, DType dtype, int at) {
    Pack pack;
    with_floats(shared_memory(offset), dtype, [&]<class E>(const E* slice) {
#pragma unroll
      for (int k = 0; k < Width; k += 4) widen<T, 4>(pack.data() + k, slice + at + offset_of(k));
    });
    return pack;
  }

  template <class E>
  __device__ static void put(E* row, int at, const Pack& pack) {
#pragma unroll
    for (int k = 0; k < Width; k += 4) narrow<4>(row + at + offset_of(k), pack.data() + k);
  }

  __device__ __noinline__ static void store_ends(Span to, int column, int vocab, Pack pack) {
    with_floats(to.data, to.dtype, [&]<class E>(E* row) {
#pragma unroll
      for (int k = 0; k < Width; ++k) {
        const int at = column + offset_of(k);
        if (at >= 0 && at < vocab) row[at] = convert<E>(pack[k]);
      }
    });
  }

  /// Calls f(z, t, first column) for each of this thread's packs. Unused loads compile away.
  template <class F>
  __device__ void each_pack(F f) const {
    for (int first = begin_; first < end_; first += spread_.slice) {
      const int count = min(spread_.slice, end_ - first);
      if (!spread_.resident) replace_slice<T>(args_, spread_, id_, hidden_, first, count);
#pragma unroll 1
      for (int at = threadIdx.x / 32 * 32 * Width + Warp::lane() * 4; at < count;
           at += blockDim.x * Width) {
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
  Exchange<sizeof(Pair<Mass<T>>)> exchange_;
};

template <class T, bool Dense>
__global__ void __launch_bounds__(most_block_threads, sizeof(T) == 4 ? 3 : 1)
    row_loss_kernel(const __grid_constant__ RowLoss args, const __grid_constant__ Spread spread) {
  await_earlier_kernels();
  const int rank = blockIdx.x % spread.blocks, row = blockIdx.x / spread.blocks;
  const RowId id = args.chunk[row];
  const T weight = args.weight<T>(id);
  touch_inputs(args, spread, id);
  if (weight == 0) {
    look_ahead<T>(args, spread, row, rank);
    __pipeline_wait_prior(0);
    const int first = rank * spread.slice;
    const int count = spread.resident ? min(spread.slice, args.vocab - first) : args.vocab;
    return skip_row<4>(Block{}, args, Task<T>(args, id), rank == 0 && threadIdx.x == 0, first,
                       count);
  }
  CardTeam<T, pack_width<T, Dense>> team(args, spread, id, rank);
  const Task<T> task(args, id);
  look_ahead<T>(args, spread, row, rank);
  if constexpr (Dense) {
    dense_row(team, args, task);
  } else {
    sparse_row(team, args, task, Slots<T>(shared_memory(spread.slots_offset), args.stored.k));
  }
}

constexpr Index static_bytes = 10 << 10;  // more than the kernel and the system take
constexpr Index warp_bytes = 8 << 10;     // of a slice, for each warp

/// Whether the row program reads a row only once, so that nothing is gained by holding it.
bool takes_one_pass(const RowLoss& args) {
  const Objective& o = args.objective;
  return !args.dense_target() && !args.gradient && o.smoothing == 0 && !o.metrics &&
         (o.hard_weight == 0 || o.inverse_temperature == 1);
}

/// The sizes are the best that were measured on an H100.
Spread spread_for(const RowLoss& args, Device device, Index room, int unit) {
  // Three blocks share a multiprocessor, so that one's arithmetic hides another's waits.
  constexpr Index block_bytes = 68 << 10, ahead_bytes = 8 << 20;
  const bool hopper = runtime::hopper_kernels(device);
  const int multiprocessors = runtime::card(device).multiprocessors;
  const int student = size_of(args.student.rows.base.dtype);
  const int column_bytes =
      student + (args.dense_target() ? size_of(args.teacher.rows.base.dtype) : 0);
  const Index columns = args.vocab + 7;  // with the lead of a row that is not aligned
  const auto slice_of = [&](int blocks) { return round_up(ceil_div(columns, blocks), unit); };

  // Only 8 are promised; more fit a whole card, but perhaps not a share of one.
  const int most = !hopper ? 1 : multiprocessors >= 128 ? most_cluster_blocks : 8;
  int blocks = 1;
  while (blocks < most && slice_of(blocks) * column_bytes > block_bytes)
    blocks += blocks < 8 ? 1 : 8;
  const Index rows_each = ceil_div(args.chunk.count, multiprocessors);
  const bool passes_by = blocks > 1 && rows_each >= 4 && takes_one_pass(args);
  const bool resident = !passes_by && slice_of(blocks) * column_bytes <= room;

  // A row that is not held gets so little room that all rows run at once, or as many as can.
  const Index share = std::clamp<Index>(room / rows_each - static_bytes, warp_bytes, block_bytes);
  const auto slice =
      static_cast<int>(resident ? slice_of(blocks) : share / column_bytes / unit * unit);
  const bool by_engine = resident && hopper;
  return {.blocks = resident ? blocks : 1,
          .slice = slice,
          .resident = resident,
          .by_engine = by_engine,
          .teacher_offset = slice * student,
          .slots_offset = slice * column_bytes,
          .ahead = by_engine ? static_cast<int>(ceil_div(ahead_bytes, columns * column_bytes)) : 0};
}

template <class T, bool Dense>
void launch_rows(Stream stream, const RowLoss& args) {
  const Index room = shared_room(stream.device(), static_bytes);
  const Index slot_bytes = Dense ? 0 : Slots<T>::bytes(args.stored.k);
  const Spread spread =
      spread_for(args, stream.device(), room - slot_bytes, 32 * pack_width<T, Dense>);

  const auto warps = static_cast<int>(
      std::min<Index>(ceil_div(spread.slots_offset, warp_bytes), most_block_threads / 32));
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
