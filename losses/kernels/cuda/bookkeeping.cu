#include <fusel/losses/kernels/bookkeeping.h>
#include <fusel/losses/kernels/groups.h>
#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {

template void launch_on_gpu(Stream, Grid, const CleanSlots&);
template void launch_on_gpu(Stream, Grid, const GroupStats&);
template void launch_on_gpu(Stream, Grid, const MoveRows&);
template void launch_on_gpu(Stream, Grid, const PackRows&);
template void launch_on_gpu(Stream, Grid, const MaskRows&);
template void launch_on_gpu(Stream, Grid, const Rescale&);
template void launch_on_gpu(Stream, Grid, const Totals&);

}  // namespace fusel::kernels
