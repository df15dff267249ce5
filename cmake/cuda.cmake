# Adds `cuda_sources` to the library.

# Kernels have targets of their own, because CMake 3.25 does not know how to ask nvcc for C++20.
function(add_kernels target architectures)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PRIVATE ${include_dir})
  target_compile_definitions(${target} PRIVATE ${fusel_definitions})
  target_compile_options(${target} PRIVATE -std=c++20 --expt-relaxed-constexpr --compress-mode=size
    -Xcompiler=-Wall,-Wextra $<$<BOOL:${FUSEL_WERROR}>:--Werror=all-warnings>)
  set_target_properties(${target} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" POSITION_INDEPENDENT_CODE ON)
  target_sources(fusel PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# The files in kernels/hopper/ use wgmma, which no other GPU has.
set(hopper_sources ${cuda_sources})
list(FILTER hopper_sources INCLUDE REGEX "/kernels/hopper/[^/]*$")
list(REMOVE_ITEM cuda_sources ${hopper_sources})
add_kernels(fusel_kernels "${cuda_architectures}" ${cuda_sources})
if(hopper)
  add_kernels(fusel_hopper_kernels 90a-real ${hopper_sources})
endif()
target_link_libraries(fusel PRIVATE CUDA::cudart_static CUDA::cublas CUDA::cublasLt)

if(fusel_cudnn)
  set(cudnn_source ops/kernels/cuda/cudnn_attention.cpp)
  target_sources(fusel PRIVATE ${cudnn_source})
  target_include_directories(fusel SYSTEM PRIVATE ${FUSEL_CUDNN_DIR} ${FUSEL_CUDNN_FRONTEND_DIR})
  # The frontend is large and only builds graphs, so optimising it would just double its build time.
  set_source_files_properties(${cudnn_source} PROPERTIES COMPILE_OPTIONS -O0
                              COMPILE_DEFINITIONS FUSEL_CUDNN_PATHS="${cudnn_paths}")
endif()
