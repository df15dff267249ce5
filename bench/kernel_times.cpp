// A library for CUDA_INJECTION64_PATH. It writes each kernel that a program runs to the file that
// FUSEL_KERNEL_TIMES names, as a line with its start and end in nanoseconds, and its name.

#include <cupti.h>
#include <cxxabi.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

std::FILE* out = nullptr;

/// The buffers are small because a program that is killed loses the last one.
void give_buffer(std::uint8_t** buffer, std::size_t* bytes, std::size_t* most_records) {
  *bytes = 32 << 10;
  *buffer = static_cast<std::uint8_t*>(std::malloc(*bytes));
  *most_records = 0;
}

void take_buffer(CUcontext, std::uint32_t, std::uint8_t* buffer, std::size_t, std::size_t bytes) {
  for (CUpti_Activity* record = nullptr;
       cuptiActivityGetNextRecord(buffer, bytes, &record) == CUPTI_SUCCESS;) {
    if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    const auto& kernel = *reinterpret_cast<CUpti_ActivityKernel9*>(record);
    char* name = abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr);
    std::fprintf(out, "%lu %lu %s\n", kernel.start, kernel.end,
                 name != nullptr ? name : kernel.name);
    std::free(name);
  }
  std::fflush(out);
  std::free(buffer);
}

}  // namespace

extern "C" int InitializeInjection() {  // NOLINT(readability-identifier-naming)
  const char* path = std::getenv("FUSEL_KERNEL_TIMES");
  out = path != nullptr ? std::fopen(path, "w") : nullptr;
  if (out == nullptr) return 0;
  cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  cuptiActivityFlushPeriod(20);
  std::atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
