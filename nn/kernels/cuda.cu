#include <fusel/nn/kernels/update.h>
#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {

template void launch_on_gpu(Stream, Grid, const AdamWUpdate&);
template void launch_on_gpu(Stream, Grid, const SgdUpdate&);

}  // namespace fusel::kernels
