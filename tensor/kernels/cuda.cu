#include <fusel/tensor/backend/cuda/launch.cuh>
#include <fusel/tensor/kernels/elementwise.h>
#include <fusel/tensor/kernels/generate.h>

namespace fusel::kernels {

template void launch_on_gpu(Stream, Grid, const Elementwise&);
template void launch_on_gpu(Stream, Grid, const CostlyElementwise&);
template void launch_on_gpu(Stream, Grid, const Arange&);
template void launch_on_gpu(Stream, Grid, const Random&);

}  // namespace fusel::kernels
