#include <fusel/ops/kernels/gemm.h>
#include <fusel/tensor/detail/cuda.h>
#include <fusel/tensor/detail/fail.h>

#include <cublas_v2.h>

#include <map>
#include <mutex>

namespace fusel::kernels {
namespace {

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) {
    fail<OutOfMemory>("matmul: the card has no memory left for cuBLAS; try empty_cache()");
  }
  fail("matmul: cuBLAS error: {}", cublasGetStatusString(status));
}

/// One handle a stream, because cuBLAS gives the same bits on every run only if streams do not
/// share its workspace.
cublasHandle_t handle_for(Stream stream) {
  static auto& handles = *new std::map<std::pair<int, void*>, cublasHandle_t>;
  cublasHandle_t& handle = handles[{stream.device().index(), stream.handle()}];
  if (handle == nullptr) {
    check(cublasCreate(&handle));
    check(cublasSetStream(handle, runtime::handle(stream)));
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  return handle;
}

cudaDataType type(const Matrix& x) {
  switch (x.base.dtype) {
    case DType::f64: return CUDA_R_64F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f16: return CUDA_R_16F;
    default: return CUDA_R_32F;
  }
}

cublasOperation_t operation(const Matrix& x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

template <class T>
void multiply(cublasHandle_t handle, const Gemm& g, cublasComputeType_t compute) {
  const auto alpha = static_cast<T>(g.alpha), beta = static_cast<T>(g.beta);
  // cuBLAS is column-major, so it is asked for cᵀ = bᵀ · aᵀ.
  check(cublasGemmStridedBatchedEx_64(
      handle, operation(g.b), operation(g.a), g.n, g.m, g.k, &alpha,  //
      g.b.base.data, type(g.b), g.b.leading, g.b.batch_stride,        //
      g.a.base.data, type(g.a), g.a.leading, g.a.batch_stride, &beta, g.c.base.data, type(g.c),
      g.c.leading, g.c.batch_stride,  //
      g.batch, compute, CUBLAS_GEMM_DEFAULT));
}

}  // namespace

void gemm_on_card(Stream stream, const Gemm& args) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const runtime::DeviceScope scope(stream.device());
  args.a.base.dtype == DType::f64 ? multiply<double>(handle_for(stream), args, CUBLAS_COMPUTE_64F)
                                  : multiply<float>(handle_for(stream), args, CUBLAS_COMPUTE_32F);
}

}  // namespace fusel::kernels
