#include <fusel/tensor/kernels/elementwise.h>
#include <fusel/tensor/kernels/generate.h>
#include <fusel/tensor/kernels/launch.cuh>

namespace fusel::kernels {

template void launch_on_card(Stream, Grid, const Elementwise&);
template void launch_on_card(Stream, Grid, const Arange&);
template void launch_on_card(Stream, Grid, const Random&);

}  // namespace fusel::kernels
