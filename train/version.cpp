#include <fusel/dist/detail/backend.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/train/detail/common.h>

#include <dlfcn.h>
#include <omp.h>

namespace fusel::training {
namespace {

/// 22809 is 2.28.9.
std::string dotted(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string file_of(void* symbol) {
  Dl_info found{};
  return dladdr(symbol, &found) != 0 ? found.dli_fname : "an unknown file";
}

/// The version and the file of cuBLAS or cuDNN, which both have a function like this one.
std::string nvidia_library(void* library, const char* get_property) {
  void* symbol = dlsym(library, get_property);
  if (symbol == nullptr) return "of an unknown version";
  std::array<int, 3> version{};
  for (int i = 0; i < 3; ++i) reinterpret_cast<int (*)(int, int*)>(symbol)(i, &version[i]);
  return fmt::format("{}.{}.{} from {}", version[0], version[1], version[2], file_of(symbol));
}

std::string cudnn() {
  if constexpr (FUSEL_CUDNN) {
    void* library = open_cudnn();
    return library != nullptr ? nvidia_library(library, "cudnnGetProperty") : "is not found";
  }
  return "is not built in";
}

std::string nccl() {
  if (dlopen(dist::nccl_file, RTLD_NOW | RTLD_GLOBAL) == nullptr) return "is not found";
  int version = 0;
  void* get_version = dist::symbol("ncclGetVersion");
  reinterpret_cast<int (*)(int*)>(get_version)(&version);
  return fmt::format("{} from {}", dotted(version), file_of(get_version));
}

}  // namespace

std::string describe_build() {
  std::string text =
      fmt::format("built with {}\nEigen {}, fmt {}, nlohmann-json {}.{}.{}\n", FUSEL_BUILT_WITH,
                  FUSEL_EIGEN, dotted(FMT_VERSION), NLOHMANN_JSON_VERSION_MAJOR,
                  NLOHMANN_JSON_VERSION_MINOR, NLOHMANN_JSON_VERSION_PATCH);
  if (runtime::built_with_cuda) {
    text += fmt::format("cuBLAS {}\ncuDNN {}\nNCCL {}\n",
                        nvidia_library(RTLD_DEFAULT, "cublasGetProperty"), cudnn(), nccl());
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

}  // namespace fusel::training
