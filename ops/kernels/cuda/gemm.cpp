#include <fusel/ops/kernels/gemm.h>
#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>

#include <cublasLt.h>
#include <cublas_v2.h>

#include <array>
#include <map>
#include <mutex>
#include <vector>

namespace fusel::kernels {
namespace {

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) {
    fail<OutOfMemory>("matmul: the GPU has no memory left for cuBLAS; try empty_cache()");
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
    // Without a workspace, cuBLAS would put allocations into a CUDA graph.
    constexpr std::size_t bytes = 32 << 20;
    void* workspace = runtime::allocate(stream.device(), bytes);
    if (workspace != nullptr) check(cublasSetWorkspace(handle, workspace, bytes));
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  return handle;
}

cudaDataType type(const Matrix& x) {
  switch (x.base.dtype) {
    case DType::f64: return CUDA_R_64F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f16: return CUDA_R_16F;
    case DType::boolean: return CUDA_R_8F_E4M3;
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

/// The layout of x's transpose, where x is [rows, cols].
cublasLtMatrixLayoutOpaque_t layout(const Matrix& x, Index rows, Index cols) {
  cublasLtMatrixLayoutOpaque_t result;
  check(cublasLtMatrixLayoutInit(&result, type(x), x.transposed ? rows : cols,
                                 x.transposed ? cols : rows, x.leading));
  return result;
}

constexpr std::size_t lt_workspace = 64 << 10;

/// A GEMM as cuBLASLt describes it.
struct LtGemm {
  cublasLtMatrixLayoutOpaque_t a, b, c;
  cublasLtMatmulDescOpaque_t matmul{};

  LtGemm(const Gemm& g, const GemmEpilogue& e)
      : a(layout(g.a, g.m, g.k)), b(layout(g.b, g.k, g.n)), c(layout(g.c, g.m, g.n)) {
    check(cublasLtMatmulDescInit(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const auto set = [&](cublasLtMatmulDescAttributes_t what, auto value) {
      check(cublasLtMatmulDescSetAttribute(&matmul, what, static_cast<const void*>(&value),
                                           sizeof value));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, operation(g.b));
    set(CUBLASLT_MATMUL_DESC_TRANSB, operation(g.a));
    // Hopper's tensor cores then keep their own sums, of fewer bits, which is 15% faster.
    if (type(g.a) == CUDA_R_8F_E4M3) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
#if CUBLAS_VERSION >= 120900
    if (e.row_scales != nullptr) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, e.column_scales);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, e.row_scales);
    }
#endif
    if (e.bias == nullptr) return;
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, e.bias);
  }

  /// The kernels that could run it, from the best down.
  std::vector<cublasLtMatmulHeuristicResult_t> rank(cublasLtHandle_t handle) {
    const std::uint32_t unsplit =
        CUBLASLT_REDUCTION_SCHEME_NONE;  // parts of a sum might be rounded
    cublasLtMatmulPreferenceOpaque_t limits;
    check(cublasLtMatmulPreferenceInit(&limits));
    const auto limit = [&](cublasLtMatmulPreferenceAttributes_t what, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&limits, what, &value, sizeof value));
    };
    limit(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, lt_workspace);
    limit(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, unsplit);
    std::vector<cublasLtMatmulHeuristicResult_t> ranked(8);
    int found = 0;  // It stays 0 on failure.
    cublasLtMatmulAlgoGetHeuristic(handle, &matmul, &b, &a, &c, &c, &limits,
                                   static_cast<int>(ranked.size()), ranked.data(), &found);
    ranked.resize(found);
    return ranked;
  }
};

/// Runs the first of the kernels that cuBLASLt ranks for which `accept(algorithm)` holds, and says
/// whether there was one. beta multiplies the addend, which is c itself if it is null.
template <class Accept>
bool multiply_lt(Stream stream, const Gemm& g, const GemmEpilogue& e, Accept accept) {
  if (CUBLAS_VERSION < 120900 && e.row_scales != nullptr) return false;
  const void* addend = e.addend != nullptr ? e.addend : g.c.base.data;
  for (const void* data :
       std::array<const void*, 5>{e.bias, addend, g.a.base.data, g.b.base.data, g.c.base.data}) {
    if (reinterpret_cast<std::uintptr_t>(data) % 256 != 0) return false;  // The ranking assumes so.
  }
  auto* const handle = reinterpret_cast<cublasLtHandle_t>(handle_for(stream));
  LtGemm lt(g, e);

  // A ranking takes 160 µs, which is thirty times a GEMM of decoding, so it is kept.
  const auto form = [](const Matrix& x) {
    return std::tuple(x.base.dtype, x.transposed, x.leading);
  };
  auto key = std::tuple(stream.device().index(), g.m, g.n, g.k, form(g.a), form(g.b), form(g.c),
                        e.bias != nullptr, e.row_scales != nullptr);
  static auto& rankings = *new std::map<decltype(key), decltype(lt.rank(handle))>;
  if (rankings.size() > 4096) rankings.clear();
  if (!rankings.contains(key)) rankings[key] = lt.rank(handle);

  for (const auto& way : rankings[key]) {
    if (!accept(way.algo)) continue;
    const auto alpha = static_cast<float>(g.alpha), beta = static_cast<float>(g.beta);
    const Storage scratch(lt_workspace, stream.device());
    check(cublasLtMatmul(handle, &lt.matmul, &alpha, g.b.base.data, &lt.b, g.a.base.data, &lt.a,
                         &beta, addend, &lt.c, g.c.base.data, &lt.c, &way.algo, scratch.data,
                         lt_workspace, runtime::handle(stream)));
    return true;
  }
  return false;
}

/// On Hopper cuBLAS may add into a large c in tiles of 320 x 128, which takes 6% longer than in
/// those of 256 x 128. This takes the latter if cuBLAS ranks them at all, and says whether it did.
bool add_in_better_tiles(Stream stream, const Gemm& g) {
  if (g.beta == 0 || g.batch > 1 || g.m * g.n < 1 << 24 || size_of(g.a.base.dtype) != 2 ||
      !runtime::hopper_kernels(stream.device())) {
    return false;
  }
  return multiply_lt(stream, g, {}, [](const cublasLtMatmulAlgo_t& algorithm) {
    std::uint32_t tile = 0;
    check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile,
                                               sizeof tile, nullptr));
    return tile == CUBLASLT_MATMUL_TILE_256x128 || tile == CUBLASLT_MATMUL_TILE_128x256;
  });
}

std::mutex mutex;  // It guards the handles and the rankings.

}  // namespace

bool gemm_with_epilogue(Stream stream, Gemm args, const GemmEpilogue& epilogue) {
  const std::scoped_lock lock(mutex);
  const runtime::DeviceScope scope(stream.device());
  args.beta = epilogue.addend != nullptr ? 1 : 0;
  return multiply_lt(stream, args, epilogue, [](const cublasLtMatmulAlgo_t&) { return true; });
}

void gemm_on_gpu(Stream stream, const Gemm& args) {
  const std::scoped_lock lock(mutex);
  const runtime::DeviceScope scope(stream.device());
  if (add_in_better_tiles(stream, args)) return;
  args.a.base.dtype == DType::f64 ? multiply<double>(handle_for(stream), args, CUBLAS_COMPUTE_64F)
                                  : multiply<float>(handle_for(stream), args, CUBLAS_COMPUTE_32F);
}

}  // namespace fusel::kernels
