#pragma once
// How a block gets its slice of a row into shared memory.

#include <fusel/losses/kernels/row_loss.h>
#include <fusel/tensor/backend/cuda/cluster.cuh>
#include <fusel/tensor/backend/cuda/group.cuh>
#include <fusel/tensor/backend/cuda/tma.cuh>

#include <cuda_pipeline_primitives.h>

namespace fusel::kernels {
namespace {

/// How a row is split over the blocks of its cluster.
struct RowSplit {
  int blocks;     // This many blocks share a row.
  int slice;      // A block holds this many columns at once, in whole tiles of a warp.
  bool resident;  // Whether blocks * slice covers the row, so that it is fetched only once.
  bool use_tma;   // Whether TMA fetches it, and not cp.async.
  int teacher_offset, slots_offset;  // In shared memory, the student's slice comes first.
  int ahead;  // A block prefetches its slice of the row this much later into L2, unless it is 0.
  RowSpans summaries{};  // If summarize_slots() has run, these are its results, as i32.
};

/// Some of a row's columns, where -1 stands for none.
struct Columns {
  const int* ids = nullptr;
  int count = 0;
};

/// The last row comes first, as L2 still has the end of what the kernel before has written.
__device__ int own_row(const RowLoss& args) { return args.chunk.count - 1 - cluster_number(); }

__device__ std::byte* shared_memory(int offset) {
  extern __shared__ __align__(16) std::byte memory[];
  return memory + offset;
}

/// The mbarrier at which TMA counts the bytes of a slice.
__device__ hopper::Barrier tma_barrier() {
  __shared__ std::uint64_t barrier;
  return {hopper::address_of(&barrier)};
}

/// Copies columns [first, end) of a row one by one, with `padding` outside [0, vocab).
template <class Group>
__device__ __noinline__ void copy_columns(std::byte* column_0, Span row, int first, int end,
                                          int vocab, float padding) {
  with_floats(row.data, row.dtype, [&]<class E>(const E* from) {
#pragma unroll 4
    for (int i = first + Group::lane(); i < end; i += Group::lanes()) {
      const bool inside = i >= 0 && i < vocab;
      reinterpret_cast<E*>(column_0)[i] = inside ? from[i * row.stride] : convert<E>(padding);
    }
  });
}

/// Applies a head's bias and softcap to a slice.
template <class T>
__device__ __noinline__ void finish_slice(int offset, const Source& source, int first, int end) {
  const Span row = Span{shared_memory(offset), source.rows.base.dtype}.at(-first);
  for (int column = max(first, 0) + threadIdx.x * 4; column < end; column += blockDim.x * 4) {
    const Tile<T, 4> tile{0, column, min(4, end - column)};
    tile.store(row, source.load(tile, row));
  }
}

/// Columns [first, end) of a row on their way to shared memory. One warp makes a Slice and calls
/// request(). The whole block then calls receive().
class Slice {
 public:
  int first, end;

  __device__ Slice(const RowLoss& args, const RowSplit& split, RowId id, int first, int end)
      : first(first), end(end), student_(copy_of(args.student.rows[id], 0, args.vocab, none)) {
    if (!args.has_full_teacher()) return;
    teacher_ = copy_of(args.teacher.rows[id], split.teacher_offset, args.vocab,
                       args.target == Target::probs ? 0 : none);
  }

  /// The student's slice, indexed by column.
  __device__ Span student() const { return Span{shared_memory(0), student_dtype()}.at(-first); }
  __device__ DType student_dtype() const { return student_.row.dtype; }
  __device__ DType teacher_dtype() const { return teacher_.row.dtype; }

  /// One thread calls this before the block's first Slice.
  __device__ static void open([[maybe_unused]] const RowLoss& args) {
#if __CUDA_ARCH__ >= 900
    tma_barrier().init(args.has_full_teacher() ? 2 : 1);
    hopper::fence_async_proxy();
#endif
  }

  __device__ void request(const RowLoss& args, const RowSplit& split) const {
    start_copy(split, student_);
    if (args.has_full_teacher()) start_copy(split, teacher_);
    copy_ends(student_, args.vocab);
    copy_ends(teacher_, args.vocab);
  }

  /// `earlier` counts the slices that this block has received.
  template <class T>
  __device__ void receive(const RowLoss& args, const RowSplit& split,
                          [[maybe_unused]] unsigned earlier) const {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (!student_.aligned || !teacher_.aligned) {
      copy_unaligned(student_, args.vocab);
      copy_unaligned(teacher_, args.vocab);
      __syncthreads();
    }
#if __CUDA_ARCH__ >= 900
    if (split.use_tma) tma_barrier().wait(earlier % 2);
#endif
    const bool student = args.student.unfinished(), teacher = args.teacher.unfinished();
    if (student) finish_slice<T>(0, args.student, first, min(end, args.vocab));
    if (teacher) finish_slice<T>(split.teacher_offset, args.teacher, first, min(end, args.vocab));
    if (student || teacher) __syncthreads();
  }

  /// Leaves -inf in those of the student's columns that lie here.
  __device__ void mask(Columns columns) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < columns.count; i += blockDim.x) {
      if (const int id = columns.ids[i]; id >= max(first, 0) && id < end) student().set(id, none);
    }
    __syncthreads();
  }

 private:
  static constexpr float none = -infinity<float>();

  /// The copy of the student's or the teacher's slice. Columns [low, high) go 16 bytes at a time.
  /// The ends go one by one, and so does all of a row that is strided or not aligned.
  struct RowCopy {
    Span row{};
    int offset = 0, low = 0, high = 0;
    float padding = 0;
    bool aligned = true;
  };

  __device__ RowCopy copy_of(Span row, int offset, int vocab, float padding) const {
    const bool aligned =
        row.stride == 1 && reinterpret_cast<std::uintptr_t>(row.at(first).data) % 16 == 0;
    const int low = first < 0 ? min(first + 8, end) : first;
    const int high = aligned ? low + max(0, min(end, vocab) - low) / 8 * 8 : low;
    return {row, offset, low, high, padding, aligned};
  }

  __device__ std::byte* column_0(const RowCopy& copy) const {
    return shared_memory(copy.offset - first * size_of(copy.row.dtype));
  }

  __device__ void start_copy(const RowSplit& split, const RowCopy& copy) const {
    const int size = size_of(copy.row.dtype), bytes = (copy.high - copy.low) * size;
    std::byte* to = column_0(copy) + copy.low * size;
    const auto* from = static_cast<const std::byte*>(copy.row.data) + copy.low * size;
    if (!split.use_tma) {
#pragma unroll 1
      for (int i = Warp::lane() * 16; i < bytes; i += 32 * 16)
        __pipeline_memcpy_async(to + i, from + i, 16);
      __pipeline_commit();
    } else if (Warp::lane() == 0) {
#if __CUDA_ARCH__ >= 900
      tma_barrier().arrive_expect_tx(bytes);
      if (bytes > 0) hopper::bulk_load(hopper::address_of(to), from, bytes, tma_barrier());
#endif
    }
  }

  __device__ void copy_ends(const RowCopy& copy, int vocab) const {
    if (!copy.row || !copy.aligned) return;
    if (first < copy.low)
      copy_columns<Warp>(column_0(copy), copy.row, first, copy.low, vocab, copy.padding);
    if (copy.high < end)
      copy_columns<Warp>(column_0(copy), copy.row, copy.high, end, vocab, copy.padding);
  }

  __device__ void copy_unaligned(const RowCopy& copy, int vocab) const {
    if (!copy.aligned)
      copy_columns<ThreadBlock>(column_0(copy), copy.row, first, end, vocab, copy.padding);
  }

  RowCopy student_, teacher_;
};

/// Starts to copy a row's summarized slots, which Slice::receive() awaits too.
__device__ void request_summary(const RowSplit& split, RowId id) {
  const int* from = static_cast<const int*>(split.summaries[id].data);
#pragma unroll 1
  for (int i = threadIdx.x * 4; i < split.summaries.row_stride; i += blockDim.x * 4)
    __pipeline_memcpy_async(shared_memory(split.slots_offset + 4 * i), from + i, 16);
  __pipeline_commit();
}

/// Asks L2 for this block's slices of a later row, and for that row's slots, so that device memory
/// works on while blocks compute. Each of a warp's first four lanes asks for one.
template <class T>
__device__ void prefetch_later_row([[maybe_unused]] const RowLoss& args,
                                   [[maybe_unused]] const RowSplit& split) {
#if __CUDA_ARCH__ >= 900
  const int row = own_row(args) - split.ahead, first = block_in_cluster() * split.slice;
  if (split.ahead == 0 || row < 0) return;
  const RowId id = args.chunk[row];
  const int lane = Warp::lane(), lanes = first > 0 ? 2 : split.summaries ? 3 : 4;
  const RowSpans& rows = lane < 2          ? (lane == 0 ? args.student : args.teacher).rows
                         : split.summaries ? split.summaries
                         : lane == 2       ? args.top_k.ids
                                           : args.top_k.logprobs;
  if (lane >= lanes || !rows || args.weight<T>(id) == 0) return;
  const Span run = rows[id].at(first);
  const int count = lane < 2          ? min(split.slice, args.vocab - first)
                    : split.summaries ? rows.row_stride
                                      : args.top_k.k;
  const auto start = reinterpret_cast<Index>(run.data), aligned = round_up(start, 16);
  const int bytes = (count * size_of(run.dtype) - static_cast<int>(aligned - start)) / 16 * 16;
  if (bytes > 0 && run.stride == 1) hopper::prefetch(aligned, bytes);
#endif
}

/// A row's small inputs are read one after another, and under load each read of L2 takes a
/// microsecond or two. So they are first brought into L1 all at once, by copies that nobody reads:
/// prefetch.global.L1 was measured to do less.
__device__ void preload_small_inputs(const RowLoss& args, const RowSplit& split, RowId id) {
  __shared__ int sink[3][32];
  if (threadIdx.x >= 32) return;
  const auto touch = [](int& to, Span from, Index i) {
    if (from && size_of(from.dtype) >= 4)
      __pipeline_memcpy_async(&to, from.at(i * from.stride).data, 4);
  };
  const int lane = threadIdx.x;
  if (4 * lane < args.top_k.k && !split.summaries) {
    touch(sink[0][lane], args.top_k.ids[id], 4 * lane);
    if (args.top_k.logprobs) touch(sink[1][lane], args.top_k.logprobs[id], 4 * lane);
  }
  if (lane == 0) {
    touch(sink[2][0], {const_cast<Index*>(args.labels), DType::i64}, id.batch);
    touch(sink[2][1], args.mean_scale, 0);
    touch(sink[2][2], args.upstream, id.batch);
    if (args.top_k.tail_logprob) touch(sink[2][3], args.top_k.tail_logprob[id], 0);
    touch(sink[2][4], args.weights, max(id.batch - split.ahead, Index{0}));
  }
  __pipeline_commit();
}

}  // namespace
}  // namespace fusel::kernels
