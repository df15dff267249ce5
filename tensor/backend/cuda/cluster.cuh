#pragma once

#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/backend/portable.h>
#include <fusel/tensor/backend/runtime.h>

namespace fusel::kernels {

struct Clusters {
  Index count;
  int blocks;  // in each; more than one needs Hopper
  int threads;
  Index shared_bytes = 0;
};

/// The most dynamic shared memory that a kernel may ask for, beside `static_bytes` of its own.
inline Index shared_room(Device device, Index static_bytes) {
  return static_cast<Index>(runtime::gpu(device).shared_bytes) - static_bytes;
}

/// Every kernel that launch_clusters() runs must call this before it touches device memory. On
/// Hopper a kernel may then start while the one before it ends, which hides its launch.
__device__ inline void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// This block's cluster, and its place there. Before Hopper each block is alone in one.
__device__ inline int cluster_number() {
#if __CUDA_ARCH__ >= 900
  return __clusterIdx().x;
#else
  return blockIdx.x;
#endif
}

__device__ inline int block_in_cluster() {
#if __CUDA_ARCH__ >= 900
  return __clusterRelativeBlockRank();
#else
  return 0;
#endif
}

template <Index StaticBytes = 0, class... Args>
void launch_clusters(Stream stream, void (*kernel)(Args...), Clusters shape, const Args&... args) {
  const auto allow = [&](cudaFuncAttribute attribute, Index value) {
    runtime::check(cudaFuncSetAttribute(kernel, attribute, static_cast<int>(value)), "launch");
  };
  // Always the same limit, so that threads which launch at once cannot lower it for each other.
  if (shape.shared_bytes + StaticBytes > 48 << 10) {
    allow(cudaFuncAttributeMaxDynamicSharedMemorySize, shared_room(stream.device(), StaticBytes));
  }
  if (shape.blocks > 8) allow(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);

  cudaLaunchAttribute hopper[3]{};
  hopper[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  hopper[0].val.programmaticStreamSerializationAllowed = 1;
  hopper[1].id = cudaLaunchAttributeClusterDimension;
  hopper[1].val.clusterDim = {static_cast<unsigned>(shape.blocks), 1, 1};
  // Blocks of one cluster may share an SM, which leaves fewer places empty.
  hopper[2].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
  hopper[2].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;
  const unsigned attributes = shape.blocks > 1 ? 3 : runtime::hopper_kernels(stream.device());
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(shape.count * shape.blocks),
                                  .blockDim = static_cast<unsigned>(shape.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = runtime::handle(stream),
                                  .attrs = hopper,
                                  .numAttrs = attributes};
  runtime::check(cudaLaunchKernelEx(&config, kernel, args...), "launch");
}

}  // namespace fusel::kernels
