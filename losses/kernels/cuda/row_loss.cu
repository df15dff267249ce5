// The row kernel on a GPU. Its two or three passes read the row from shared memory, so that device
// memory is read only once. A row of 128k logits does not fit one SM, so on Hopper a cluster of up
// to 16 blocks shares it. On other GPUs, or for a row too long even for a cluster, a
// single block takes the row and streams it through a slice at a time.

#include <fusel/losses/kernels/cuda/gpu_team.cuh>
#include <fusel/losses/kernels/math/log_probs_row.h>
#include <fusel/losses/kernels/math/row_program.h>
#include <fusel/tensor/detail/impl.h>

namespace fusel::kernels {
namespace {

enum class Program : std::uint8_t { full, sparse, log_probs };

/// summaries[row] = the row's summarized slots. The grid has a block for each row. In the row
/// kernel each block of a cluster would repeat this, while its slice took up shared memory.
template <class T>
__global__ void summarize_slots(const __grid_constant__ RowLoss args, const RowSplit split) {
  wait_for_prior_grid();
  const RowId id = args.chunk[blockIdx.x];
  if (args.weight<T>(id) == 0) return;
  const Slots<T> slots(shared_memory(0), args.top_k.k);
  slots.gather(ThreadBlock{}, args, id);
  slots.summarize(ThreadBlock{}, args, id);
  auto* to = static_cast<uint4*>(split.summaries[id].data);
  for (int i = threadIdx.x; i < split.summaries.row_stride / 4; i += blockDim.x)
    to[i] = reinterpret_cast<const uint4*>(shared_memory(0))[i];
}

/// The grid has a cluster for each row of the chunk. 80 registers are the most that let three
/// blocks share an SM.
template <class T, Program program>
__global__ void __maxnreg__(sizeof(T) == 4 ? 80 : 128)
    row_loss_kernel(const __grid_constant__ RowLoss args, const __grid_constant__ RowSplit split) {
  GpuTeam<T, program == Program::full> team(args, split);
  wait_for_prior_grid();
  const RowId id = args.chunk[own_row(args)];
  const T weight = args.weight<T>(id);
  preload_small_inputs(args, split, id);
  if (program == Program::sparse && split.summaries) request_summary(split, id);
  team.fetch(id, weight);
  if (weight == 0) {
    __pipeline_wait_prior(0);
    const int first = block_in_cluster() * split.slice;
    const int count = split.resident ? min(split.slice, args.vocab - first) : args.vocab;
    return skip_row<T, 4>(ThreadBlock{}, args, id, team.reports(), first, count);
  }
  const Slots<T> slots(shared_memory(split.slots_offset), args.top_k.k);
  if constexpr (program == Program::full) full_row<T>(team, args, id);
  if constexpr (program == Program::sparse) {
    if (!split.summaries) slots.load(team.group(), args, id);
    sparse_row(team, args, id, slots);
  }
  if constexpr (program == Program::log_probs) log_probs_row(team, args, id, slots);
}

// The sizes are the best that were measured on an H100. Three blocks of eight warps share a
// SM, so that one's arithmetic hides another's waits.
constexpr Index block_bytes = 68 << 10,
                warp_bytes = block_bytes / 8;  // These count the slices alone.
constexpr Index ahead_bytes = 8 << 20;         // L2 evicts a prefetch of 20 MiB before its use.
constexpr Index static_bytes = 4 << 10;        // The kernel and the driver take less than this.

RowSplit split_for(const RowLoss& args, Device device, Index room, int unit) {
  const bool hopper = runtime::hopper_kernels(device);
  const int sm_count = runtime::gpu(device).sm_count;
  const int student = size_of(args.student.rows.base.dtype);
  const int column_bytes =
      student + (args.has_full_teacher() ? size_of(args.teacher.rows.base.dtype) : 0);
  // A misaligned row starts up to 7 columns early. A head's skipped rows have no logits at all.
  const Index columns = args.student.rows ? args.vocab + 7 : 1;
  const auto slice_of = [&](int blocks) { return round_up(ceil_div(columns, blocks), unit); };

  // CUDA promises clusters of 8 blocks. More fit a whole GPU, but perhaps not a MIG slice.
  const int most = !hopper ? 1 : sm_count >= 128 ? most_cluster_blocks : 8;
  int blocks = 1;
  while (blocks < most && slice_of(blocks) * column_bytes > block_bytes)
    blocks += blocks < 8 ? 1 : 8;  // Sizes from 9 to 15 leave SMs of a GPC idle.
  const Index rows_each = ceil_div(args.chunk.count, sm_count);
  const bool resident = slice_of(blocks) * column_bytes <= room;

  // A row that is not held gets so little room that all rows run at once, or as many as can.
  const Index share = std::clamp<Index>(room / rows_each - static_bytes, warp_bytes, block_bytes);
  const auto slice =
      static_cast<int>(resident ? slice_of(blocks) : share / column_bytes / unit * unit);
  const Index row_bytes = columns * column_bytes;
  return {.blocks = resident ? blocks : 1,
          .slice = slice,
          .resident = resident,
          .use_tma = hopper,
          .teacher_offset = slice * student,
          .slots_offset = slice * column_bytes,
          .ahead = hopper && resident ? static_cast<int>(ceil_div(ahead_bytes, row_bytes)) : 0};
}

/// It is always faster, but a short row's many slots would take too much memory beside it.
bool summarizes_first(const RowLoss& args, const RowSplit& split, Index summary_bytes) {
  const Span logits = args.student.rows.base;
  return logits && (split.blocks > 1 || 32 * summary_bytes <= args.vocab * size_of(logits.dtype));
}

template <class T, Program program>
void launch_rows(Stream stream, const RowLoss& args) {
  constexpr bool full = program == Program::full;
  const Index room = shared_room(stream.device(), static_bytes);
  const int k = args.top_k.k;
  Index slot_bytes = full ? 0 : Slots<T>::bytes(k);
  RowSplit split = split_for(args, stream.device(), room - slot_bytes, 32 * pack_width<T, full>);

  std::optional<Storage> summaries;
  if (program == Program::sparse && summarizes_first(args, split, Slots<T>::summarized_bytes(k))) {
    const Clusters rows{args.chunk.count, 1, std::min<int>(round_up(k + 1, 32), 384), slot_bytes};
    slot_bytes = Slots<T>::summarized_bytes(k);
    summaries.emplace(rows.count * slot_bytes, stream.device());
    split.summaries = {
        .base{summaries->data, DType::i32}, .row_stride = slot_bytes / 4, .of_chunk = true};
    launch_clusters(stream, summarize_slots<T>, rows, args, split);
  }

  // A thread's slots wait for each other, so it gets few. Two blocks of 12 warps still share an SM.
  const Index for_slots = std::min<Index>(k / 64, 12);
  const auto warps = static_cast<int>(std::min<Index>(
      std::max(ceil_div(split.slots_offset, warp_bytes), for_slots), most_block_threads / 32));
  launch_clusters<static_bytes>(
      stream, row_loss_kernel<T, program>,
      {args.chunk.count, split.blocks, 32 * warps, split.slots_offset + slot_bytes}, args, split);
}

}  // namespace

void row_loss_on_gpu(Stream stream, const RowLoss& args) {
  const runtime::DeviceScope scope(stream.device());
  if (launch_loss_alone(stream, args)) return;
  with_compute_type<RowLoss>(args.compute, [&]<class T>(T) {
    if (args.has_full_teacher()) return launch_rows<T, Program::full>(stream, args);
    if (args.target == Target::ids) return launch_rows<T, Program::log_probs>(stream, args);
    launch_rows<T, Program::sparse>(stream, args);
  });
}

}  // namespace fusel::kernels
