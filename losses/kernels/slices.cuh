#pragma once
// How a block gets its slice of a row into shared memory.

#include <fusel/losses/kernels/hopper.cuh>
#include <fusel/losses/kernels/row_loss.h>

#include <cuda_pipeline_primitives.h>

namespace fusel::kernels {
namespace {

/// How rows are spread over blocks.
struct Spread {
  int blocks;      // for a row
  int slice;       // the columns that a block holds at once; whole tiles of a warp
  bool resident;   // whether blocks * slice covers the row
  bool by_engine;  // whether Hopper's copy engine fetches it; only if it is resident
  int teacher_offset, slots_offset;  // in shared memory, where the student's slice comes first
  int ahead;  // a block asks L2 for its slice of the row this much later; 0 for none
};

__device__ std::byte* shared_memory(int offset) {
  extern __shared__ __align__(16) std::byte memory[];
  return memory + offset;
}

/// Copies columns [first, end) of a row one by one, with `padding` outside [0, vocab).
__device__ __noinline__ void copy_columns(std::byte* column_0, Span row, int first, int end,
                                          int vocab, float padding) {
  with_floats(row.data, row.dtype, [&]<class E>(const E* from) {
#pragma unroll 4
    for (int i = first + threadIdx.x; i < end; i += blockDim.x) {
      const bool inside = i >= 0 && i < vocab;
      reinterpret_cast<E*>(column_0)[i] = inside ? from[i * row.stride] : convert<E>(padding);
    }
  });
}

/// Where the copy engine reports.
__device__ hopper::Barrier landed() {
  __shared__ std::uint64_t barrier;
  return {hopper::address_of(&barrier)};
}

/// Starts to copy columns [first, first + count) of a row. All but the ends go 16 bytes at a time.
__device__ void start_copy(bool by_engine, int offset, Span row, int first, int count, int vocab,
                           float padding) {
  const int size = size_of(row.dtype), end = first + count;
  std::byte* to = shared_memory(offset) - first * size;
  const auto* from = static_cast<const std::byte*>(row.data);
  const bool aligned =
      row.stride == 1 && reinterpret_cast<std::uintptr_t>(from + first * size) % 16 == 0;
  const int low = !aligned ? end : first < 0 ? min(first + 8, end) : first;
  const int high = low + max(0, min(end, vocab) - low) / 8 * 8;
  if (!by_engine) {
#pragma unroll 1
    for (int i = low * size + threadIdx.x * 16; i < high * size; i += blockDim.x * 16) {
      __pipeline_memcpy_async(to + i, from + i, 16);
    }
    __pipeline_commit();
  } else if (threadIdx.x == 0) {
#if __CUDA_ARCH__ >= 900
    const int bytes = (high - low) * size;
    landed().arrive_expecting(bytes);
    if (bytes > 0) {
      hopper::load_run(hopper::address_of(to + low * size), from + low * size, bytes, landed());
    }
#endif
  }
  if (first < low) copy_columns(to, row, first, low, vocab, padding);
  if (high < end) copy_columns(to, row, high, end, vocab, padding);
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
#if __CUDA_ARCH__ >= 900
  if (spread.by_engine && threadIdx.x == 0) {
    landed().init(args.dense_target() ? 2 : 1);
    hopper::publish_to_copy_engine();
  }
#endif
  start_copy(spread.by_engine, 0, args.student.rows[id], first, count, args.vocab, none);
  if (!args.dense_target()) return;
  start_copy(spread.by_engine, spread.teacher_offset, args.teacher.rows[id], first, count,
             args.vocab, args.target == Target::probs ? 0 : none);
}

/// A row's small inputs are read one after another, and under load each read of L2 takes a
/// microsecond or two. So they are first brought into L1 all at once, by copies that nobody reads:
/// prefetch.global.L1 was measured to do less.
__device__ void touch_inputs(const RowLoss& args, const Spread& spread, RowId id) {
  __shared__ int sink[3][32];
  if (threadIdx.x >= 32) return;
  const auto touch = [](int& to, Span from, Index i) {
    if (from && size_of(from.dtype) >= 4)
      __pipeline_memcpy_async(&to, from.at(i * from.stride).data, 4);
  };
  const int lane = threadIdx.x;
  if (4 * lane < args.stored.k) {
    touch(sink[0][lane], args.stored.ids[id], 4 * lane);
    touch(sink[1][lane], args.stored.logprobs[id], 4 * lane);
  }
  if (lane == 0) {
    touch(sink[2][0], {const_cast<Index*>(args.labels), DType::i64}, id.batch);
    touch(sink[2][1], args.mean_scale, 0);
    touch(sink[2][2], args.upstream, id.batch);
    if (args.stored.tail_logprob) touch(sink[2][3], args.stored.tail_logprob[id], 0);
    touch(sink[2][4], args.weights, min(id.batch + spread.ahead, args.batch_rows - 1));
  }
  __pipeline_commit();
}

/// Device memory then works on while blocks compute, and a later block finds its slice in L2.
template <class T>
__device__ void look_ahead(const RowLoss& args, const Spread& spread, Index row, int rank) {
#if __CUDA_ARCH__ >= 900
  const int side = blockDim.x - 1 - threadIdx.x, first = rank * spread.slice;
  if (spread.ahead == 0 || side > args.dense_target() || row + spread.ahead >= args.chunk.count) {
    return;
  }
  const RowId id = args.chunk[row + spread.ahead];
  const Span slice = (side == 0 ? args.student : args.teacher).rows[id].at(first);
  const int bytes = min(spread.slice, args.vocab - first) * size_of(slice.dtype) - 16;
  if (bytes < 16 || slice.stride != 1 || args.weight<T>(id) == 0) return;
  hopper::prefetch(round_up(reinterpret_cast<Index>(slice.data), 16), bytes / 16 * 16);
#endif
}

template <class T>
__device__ void receive(const RowLoss& args, const Spread& spread, int first, int count) {
  __pipeline_wait_prior(0);
  __syncthreads();
#if __CUDA_ARCH__ >= 900
  if (spread.by_engine) landed().wait(0);
#endif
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

}  // namespace
}  // namespace fusel::kernels
