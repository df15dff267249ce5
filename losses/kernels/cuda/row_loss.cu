// On a GPU the passes over a row read it from shared memory. A row of 128k logits does not fit one
// SM, and a row on each of them overflows L2, so on Hopper a cluster of blocks shares
// the row, and device memory is read once. Elsewhere, for a row too long even for that, or if there
// is only one pass, one block takes the row and fetches it a slice at a time for each pass.

#include <fusel/losses/kernels/cuda/gpu_team.cuh>
#include <fusel/losses/kernels/math/row_program.h>

namespace fusel::kernels {
namespace {

/// 80 registers are the most that let three blocks share an SM.
template <class T, bool Dense>
__global__ void __maxnreg__(sizeof(T) == 4 ? 80 : 128)
    row_loss_kernel(const __grid_constant__ RowLoss args, const __grid_constant__ Spread spread) {
  GpuTeam<T, Dense> team(args, spread);
  wait_for_prior_grid();
  const RowId id = args.chunk[cluster_number()];
  const T weight = args.weight<T>(id);
  touch_inputs(args, spread, id);
  team.fetch(id, weight);
  if (weight == 0) {
    __pipeline_wait_prior(0);
    const int first = block_in_cluster() * spread.slice;
    const int count = spread.resident ? min(spread.slice, args.vocab - first) : args.vocab;
    return skip_row<T, 4>(Block{}, args, id, team.reports(), first, count);
  }
  if constexpr (Dense) {
    full_row<T>(team, args, id);
  } else {
    sparse_row(team, args, id, Slots<T>(shared_memory(spread.slots_offset), args.top_k.k));
  }
}

// The sizes are the best that were measured on an H100. Three blocks of eight warps share a
// SM, so that one's arithmetic hides another's waits.
constexpr Index block_bytes = 68 << 10, warp_bytes = block_bytes / 8;  // of slices
constexpr Index ahead_bytes = 10 << 20;  // asked of L2 early; twice as much is evicted unread
constexpr Index static_bytes = 4 << 10;  // more than the kernel and the system take

/// Whether the row program reads a row only once, so that nothing is gained by holding it.
bool takes_one_pass(const RowLoss& args) {
  const Objective& o = args.objective;
  return !args.has_full_teacher() && !args.gradient && o.smoothing == 0 && !o.metrics &&
         (o.hard_weight == 0 || o.inv_temperature == 1);
}

Spread spread_for(const RowLoss& args, Device device, Index room, int unit) {
  const bool hopper = runtime::hopper_kernels(device);
  const int sm_count = runtime::gpu(device).sm_count;
  const int student = size_of(args.student.rows.base.dtype);
  const int column_bytes =
      student + (args.has_full_teacher() ? size_of(args.teacher.rows.base.dtype) : 0);
  const Index columns = args.vocab + 7;  // with the lead of a row that is not aligned
  const auto slice_of = [&](int blocks) { return round_up(ceil_div(columns, blocks), unit); };

  // Only 8 are promised; more fit a whole GPU, but perhaps not a share of one.
  const int most = !hopper ? 1 : sm_count >= 128 ? most_cluster_blocks : 8;
  int blocks = 1;
  while (blocks < most && slice_of(blocks) * column_bytes > block_bytes)
    blocks += blocks < 8 ? 1 : 8;  // sizes in between fill the GPU badly
  const Index rows_each = ceil_div(args.chunk.count, sm_count);
  const bool passes_by = blocks > 1 && rows_each >= 4 && takes_one_pass(args);
  const bool resident = !passes_by && slice_of(blocks) * column_bytes <= room;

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

template <class T, bool Dense>
void launch_rows(Stream stream, const RowLoss& args) {
  const Index room = shared_room(stream.device(), static_bytes);
  const Index slot_bytes = Dense ? 0 : Slots<T>::bytes(args.top_k.k);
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

void row_loss_on_gpu(Stream stream, const RowLoss& args) {
  const runtime::DeviceScope scope(stream.device());
  with_compute_type<RowLoss>(args.compute, [&]<class T>(T) {
    args.has_full_teacher() ? launch_rows<T, true>(stream, args)
                            : launch_rows<T, false>(stream, args);
  });
}

}  // namespace fusel::kernels
