#include <fusel/ops/detail/attention.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>

#include "commands.h"

#include <CLI/Version.hpp>
#include <dlfcn.h>
#include <omp.h>

namespace distill {
namespace {

/// The version and the file of one of NVIDIA's libraries, which all have a function like this one.
std::string nvidia_library(void* library, const char* get_property) {
  void* symbol = dlsym(library, get_property);
  Dl_info found{};
  if (symbol == nullptr || dladdr(symbol, &found) == 0) return "of an unknown version";
  std::array<int, 3> version{};
  for (int i = 0; i < 3; ++i) reinterpret_cast<int (*)(int, int*)>(symbol)(i, &version[i]);
  return fmt::format("{}.{}.{} from {}", version[0], version[1], version[2], found.dli_fname);
}

std::string cudnn() {
  if constexpr (FUSEL_CUDNN) {
    void* library = open_cudnn();
    return library != nullptr ? nvidia_library(library, "cudnnGetProperty") : "is not found";
  }
  return "is not built in";
}

}  // namespace

std::string describe_build() {
  std::string text = fmt::format(
      "fusel-distill {}\nbuilt with {}\nEigen {}, fmt {}.{}.{}, nlohmann-json {}.{}.{}, CLI11 {}\n",
      FUSEL_VERSION, FUSEL_BUILT_WITH, FUSEL_EIGEN, FMT_VERSION / 10000, FMT_VERSION / 100 % 100,
      FMT_VERSION % 100, NLOHMANN_JSON_VERSION_MAJOR, NLOHMANN_JSON_VERSION_MINOR,
      NLOHMANN_JSON_VERSION_PATCH, CLI11_VERSION);
  if (runtime::built_with_cuda) {
    text += fmt::format("cuBLAS {}\ncuDNN {}\n", nvidia_library(RTLD_DEFAULT, "cublasGetProperty"),
                        cudnn());
  }
  text += fmt::format("cpu: {} threads", omp_get_max_threads());
  const runtime::Inventory& found = runtime::inventory();
  if (found.gpus.empty()) text += "\ncuda: " + found.why_none;
  for (int i = 0; const runtime::Gpu& gpu : found.gpus) {
    text += fmt::format("\ncuda:{}: {}, compute capability {}.{}{}, {}", i++, gpu.name,
                        gpu.capability / 10, gpu.capability % 10,
                        gpu.is_usable() ? "" : " (too old)", format_bytes(gpu.memory_bytes));
  }
  return text;
}

}  // namespace distill
