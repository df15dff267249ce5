#include <fusel/nn/kernels/multi_tensor.h>
#include <fusel/nn/kernels/sample.h>
#include <fusel/nn/kernels/update.h>
#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {

template void launch_on_gpu(Stream, Grid, const ForEach<AdamWUpdate>&);
template void launch_on_gpu(Stream, Grid, const Sample&);
template void launch_on_gpu(Stream, Grid, const SumSquares&);
template void launch_on_gpu(Stream, Grid, const SgdUpdate&);

}  // namespace fusel::kernels
