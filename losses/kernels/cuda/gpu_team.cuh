#pragma once
// The Team of row_program.h on a GPU. Each block of a cluster runs one, over its slice of the row.

#include <fusel/losses/kernels/cuda/cluster_reduce.cuh>
#include <fusel/losses/kernels/cuda/slices.cuh>
#include <fusel/losses/kernels/math/divergences.h>
#include <fusel/losses/kernels/math/slots.h>
#include <fusel/losses/kernels/math/softmax_state.h>
#include <fusel/losses/kernels/math/terms.h>

namespace fusel::kernels {
namespace {

/// A sparse loss does little with each column, so a thread takes more at a time.
template <class T, bool Full>
constexpr int pack_width = sizeof(T) == 8 ? 4
                           : Full         ? 8
                                          : 16;

/// Before and between the passes each job goes to a single warp, so that jobs overlap and the other
/// warps spend neither instructions nor registers on them. Results wait in shared memory.
template <class T, bool Full>
class GpuTeam {
  /// A thread takes this many columns at a time, in runs of four that lie 128 apart. A warp's
  /// access is then contiguous in every dtype.
  static constexpr int Width = pack_width<T, Full>;

 public:
  /// This touches no device memory, so it may run before the previous kernel has ended.
  __device__ GpuTeam(const RowLoss& args, const RowSplit& split) : args_(args), split_(split) {
    if (threadIdx.x == blockDim.x - 32) Slice::open(args);
    reduce_.open(split.blocks);
  }

  /// Starts to fetch the row, if it counts. The addresses are worked out while its weight loads.
  __device__ void fetch(RowId id, const T& weight) const {
    if (!fetches()) return;
    // Slices start where the student's row is aligned, so an odd vocabulary costs only its ends.
    const Span row = args_.student.rows[id];
    const auto address = reinterpret_cast<std::uintptr_t>(row.data);
    const int lead = (address >> (__ffs(size_of(row.dtype)) - 1)) % 8;
    const int begin = block_in_cluster() * split_.slice - lead, reach = max(0, args_.vocab - begin);
    const int end =
        begin + round_up(split_.resident ? min(reach, split_.slice) : reach, 32 * Width);
    const Slice slice(args_, split_, id, begin, min(begin + split_.slice, end));
    if (weight != 0) slice.request(args_, split_);

    const Span to = args_.gradient[id];
    const bool aligned =
        reinterpret_cast<std::uintptr_t>(to.at(begin).data) % min(16, 4 * size_of(to.dtype)) == 0;
    const unsigned whole_packs = aligned ? max(0, args_.vocab - offset_of(Width - 1)) : 0;
    if (Warp::lane() == 0) part() = {id, slice, begin, end, to, whole_packs};
    prefetch_later_row<T>(args_, split_);
  }

  __device__ static ThreadBlock group() { return {}; }
  __device__ static bool reports() { return block_in_cluster() == 0 && threadIdx.x == 0; }

  __device__ void await() const {
    part().slice.template receive<T>(args_, split_, 0);
    reduce_.await_peers(split_.blocks);
  }

  template <class F>
  __device__ static const auto& prepare(F f) {
    return shared_result(threadIdx.x / 32 == (blockDim.x > 64 ? blockDim.x / 32 - 2 : 0),
                         Warp::lane() == 0, f);
  }

  __device__ static int column(Tile<T, Width> tile, int k) { return tile.first + offset_of(k); }

  template <class V, class F>
  __device__ V fold(V total, F f) const {
    each_pack([&](const Pack& z, const Pack& t, int column, bool /*keeps*/) {
      total = f(total, Tile<T, Width>{0, column, Width}, z.data(), t.data());
    });
    return total;
  }

  /// Many slots are worth the whole block's barriers.
  template <class V, class Combine, class F>
  __device__ const auto& all_reduce(V own, V identity, Combine combine, F f,
                                    bool for_report = false) {
    const WarpOrBlock group{!Full && args_.top_k.k > 64};
    return reduce_.all(own, identity, combine, split_.blocks, group, f, for_report);
  }

  /// The slopes replace the teacher's slice in shared memory if that is resident and has their
  /// dtype. Otherwise write() computes them again.
  template <class F>
  __device__ Pair<T> keep_slopes(F f) const {
    Pair<T> total{};
    T* kept = reinterpret_cast<T*>(shared_memory(split_.teacher_offset)) - part().begin;
    each_pack([&](const Pack& z, Pack t, int column, bool keeps) {
      total = total + to_slopes(f, z, t);
      if (!keeps) return;
#pragma unroll
      for (int k = 0; k < Width; k += 4) narrow<4>(kept + column + offset_of(k), t.data() + k);
    });
    return total;
  }

  template <class Terms, class F>
  __device__ T write(Terms term, bool kept, F f, const GradCorrections<T>& corrections) const {
    T total = 0;
    const bool extended = corrections.any();
    const Span to = part().gradient;
    const unsigned whole_packs = part().whole_packs;
    each_pack([&](const Pack& z, Pack pack, int column, bool keeps) {
      const Tile<T, Width> tile{0, column, Width};
      if (!kept || !keeps) total += to_slopes(term, z, pack).first;
      tile.each([&](int k) { pack[k] = f(z[k], pack[k]); });
      if (extended) tile.each([&](int k) { pack[k] = corrections(pack[k], z[k]); });
      if (static_cast<unsigned>(column) < whole_packs) {
        with_floats(to.data, to.dtype, [&](auto* row) { store(row + column, pack); });
      } else {
        store_ends(to, column, args_.vocab, pack);
      }
    });
    return total;
  }

  /// Slots that have not come summarized are loaded already, and their row has only this block.
  __device__ void take(Slots<T> slots) {
    if (!split_.summaries) {
      slots.read_logits(group(), [&](int i) {
        return split_.resident ? part().slice.student().template get<T>(slots.id[i])
                               : args_.student.template get<T>(part().id, slots.id[i]);
      });
      slots.summarize(group(), args_, part().id);
    }
    masked_ = {slots.id, slots.k + 1};
    part().slice.mask(masked_);
  }

  __device__ static bool owns(int column) { return part().begin <= column && column < part().end; }
  __device__ static void patch(int column, T value) { part().gradient.set(column, value); }

 private:
  using Pack = std::array<T, Width>;

  struct Part {
    RowId id;
    Slice slice;     // This one is in shared memory now.
    int begin, end;  // These are the block's columns, with the padding.
    Span gradient;
    unsigned whole_packs;  // Packs that start below this column are stored as vectors.
    unsigned slices = 1;   // The count of slices fetched so far gives the barrier's parity.
  };

  __device__ static Part& part() {
    __shared__ __align__(16) std::byte memory[sizeof(Part)];
    return *reinterpret_cast<Part*>(memory);
  }

  static constexpr int offset_of(int k) { return k % 4 + k / 4 * 128; }

  __device__ static bool fetches() { return threadIdx.x >= blockDim.x - 32; }

  __device__ __noinline__ static void replace_slice(const RowLoss& args, const RowSplit& split,
                                                    Columns masked, int first) {
    Part& own = part();
    const unsigned earlier = own.slices;
#if __CUDA_ARCH__ >= 900
    hopper::fence_async_proxy();  // Our earlier writes must not land after TMA's.
#endif
    __syncthreads();
    if (fetches()) {
      const Slice slice(args, split, own.id, first, min(first + split.slice, own.end));
      slice.request(args, split);
      if (Warp::lane() == 0) own.slice = slice, own.slices = earlier + 1;
    }
    own.slice.template receive<T>(args, split, earlier);
    own.slice.mask(masked);
  }

  __device__ static Pack load(int offset, DType dtype, int at) {
    Pack pack;
    with_floats(shared_memory(offset), dtype, [&]<class E>(const E* slice) {
#pragma unroll
      for (int k = 0; k < Width; k += 4) widen<T, 4>(pack.data() + k, slice + at + offset_of(k));
    });
    return pack;
  }

  /// The stores are marked evict-first, or they would push the prefetched rows out of L2.
  template <class E>
  __device__ static void store(E* to, const Pack& pack) {
    using Word = std::conditional_t<sizeof(E) == 2, uint2, uint4>;
    constexpr int words = 4 * sizeof(E) / sizeof(Word);
#pragma unroll
    for (int k = 0; k < Width; k += 4) {
      const auto run = bit_cast<std::array<Word, words>>(narrowed<4, E>(pack.data() + k));
#pragma unroll
      for (int i = 0; i < words; ++i)
        __stcs(reinterpret_cast<Word*>(to + offset_of(k)) + i, run[i]);
    }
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

  /// Calls f(z, t, first column, whether slopes are kept) for each of this thread's packs.
  template <class F>
  __device__ void each_pack(F f) const {
    constexpr DType plain = dtype_of<T>();
    for (int first = part().begin; first < part().end; first += split_.slice) {
      if (first != part().slice.first) replace_slice(args_, split_, masked_, first);
      const DType student = part().slice.student_dtype(), teacher = part().slice.teacher_dtype();
      const bool keeps = Full && split_.resident && teacher == plain;
      // The usual dtypes get loops of their own, where no branch comes between loads and
      // arithmetic.
      if (sizeof(T) == 4 && student == plain && (!Full || keeps)) {
        each_pack_of(plain, plain, Full, first, f);
      } else if (sizeof(T) == 4 && student == DType::bf16 && (!Full || teacher == student)) {
        each_pack_of(DType::bf16, DType::bf16, false, first, f);
      } else {
        each_pack_of(student, teacher, keeps, first, f);
      }
    }
  }

  template <class F>
  __device__ __forceinline__ void each_pack_of(DType student, DType teacher, bool keeps, int first,
                                               F f) const {
    const int count = part().slice.end - first;
#pragma unroll 1
    for (int at = threadIdx.x / 32 * 32 * Width + Warp::lane() * 4; at < count;
         at += blockDim.x * Width) {
      f(load(0, student, at), Full ? load(split_.teacher_offset, teacher, at) : Pack{}, first + at,
        keeps);
    }
  }

  const RowLoss& args_;
  const RowSplit& split_;
  Columns masked_;
  ClusterReduce<sizeof(Pair<SoftmaxState<T>>)> reduce_;
};

}  // namespace
}  // namespace fusel::kernels
