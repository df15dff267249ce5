#include <fusel/ops/kernels/activations.h>
#include <fusel/ops/kernels/attention.h>
#include <fusel/ops/kernels/delta_rule.h>
#include <fusel/ops/kernels/embedding.h>
#include <fusel/ops/kernels/experts.h>
#include <fusel/ops/kernels/fp8.h>
#include <fusel/ops/kernels/indexing.h>
#include <fusel/ops/kernels/norm.h>
#include <fusel/ops/kernels/paged_cache.h>
#include <fusel/ops/kernels/reduce.h>
#include <fusel/ops/kernels/softmax.h>
#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {

template void launch_on_gpu(Stream, Grid, const AppendToCache&);
template void launch_on_gpu(Stream, Grid, const Argmax&);
template void launch_on_gpu(Stream, Grid, const CausalSoftmax&);
template void launch_on_gpu(Stream, Grid, const CountChoices&);
template void launch_on_gpu(Stream, Grid, const FromE4m3&);
template void launch_on_gpu(Stream, Grid, const Glu<Fn::gelu>&);
template void launch_on_gpu(Stream, Grid, const Glu<Fn::gelu_tanh>&);
template void launch_on_gpu(Stream, Grid, const Glu<Fn::relu>&);
template void launch_on_gpu(Stream, Grid, const Glu<Fn::silu>&);
template void launch_on_gpu(Stream, Grid, const GluBackward<Fn::gelu>&);
template void launch_on_gpu(Stream, Grid, const GluBackward<Fn::gelu_tanh>&);
template void launch_on_gpu(Stream, Grid, const GluBackward<Fn::relu>&);
template void launch_on_gpu(Stream, Grid, const GluBackward<Fn::silu>&);
template void launch_on_gpu(Stream, Grid, const Indexed&);
template void launch_on_gpu(Stream, Grid, const LookUp&);
template void launch_on_gpu(Stream, Grid, const MixChoices&);
template void launch_on_gpu(Stream, Grid, const Norm&);
template void launch_on_gpu(Stream, Grid, const NormBackward&);
template void launch_on_gpu(Stream, Grid, const PagedScores&);
template void launch_on_gpu(Stream, Grid, const PagedValues&);
template void launch_on_gpu(Stream, Grid, const PlaceChoices&);
template void launch_on_gpu(Stream, Grid, const QuantizeRows<Fn::copy>&);
template void launch_on_gpu(Stream, Grid, const QuantizeRows<Fn::gelu_tanh>&);
template void launch_on_gpu(Stream, Grid, const QuantizeRows<Fn::silu>&);
template void launch_on_gpu(Stream, Grid, const Rotate&);
template void launch_on_gpu(Stream, Grid, const ScanSlabs&);
template void launch_on_gpu(Stream, Grid, const ShortConv&);
template void launch_on_gpu(Stream, Grid, const ShortConvBackward&);
template void launch_on_gpu(Stream, Grid, const Softmax&);
template void launch_on_gpu(Stream, Grid, const SoftmaxBackward&);
template void launch_on_gpu(Stream, Grid, const SpreadTokens&);
template void launch_on_gpu(Stream, Grid, const SumLanes&);
template void launch_on_gpu(Stream, Grid, const SumRuns&);
template void launch_on_gpu(Stream, Grid, const SumSlabs&);

}  // namespace fusel::kernels
