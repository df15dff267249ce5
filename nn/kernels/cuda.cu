#include <fusel/nn/kernels/update.h>
#include <fusel/tensor/kernels/launch.cuh>

namespace fusel::kernels {

template void launch_on_card(Stream, Grid, const AdamWUpdate&);
template void launch_on_card(Stream, Grid, const SgdUpdate&);

}  // namespace fusel::kernels
