# Adds `cuda_sources` to the library.

# A target of its own, because CMake 3.25 does not know how to ask nvcc for C++20.
add_library(fusel_kernels OBJECT ${cuda_sources})
target_include_directories(fusel_kernels PRIVATE ${include_dir})
target_compile_definitions(fusel_kernels PRIVATE ${fusel_definitions})
target_compile_options(fusel_kernels PRIVATE -std=c++20 --expt-relaxed-constexpr --compress-mode=size
  -Xcompiler=-Wall,-Wextra $<$<BOOL:${FUSEL_WERROR}>:--Werror=all-warnings>)
set_target_properties(fusel_kernels PROPERTIES
  CUDA_ARCHITECTURES "${cuda_architectures}" POSITION_INDEPENDENT_CODE ON)

target_sources(fusel PRIVATE $<TARGET_OBJECTS:fusel_kernels>)
target_link_libraries(fusel PRIVATE CUDA::cudart_static CUDA::cublas CUDA::cublasLt)

if(fusel_cudnn)
  set(cudnn_source ops/kernels/cuda/cudnn_attention.cpp)
  target_sources(fusel PRIVATE ${cudnn_source})
  target_include_directories(fusel SYSTEM PRIVATE ${FUSEL_CUDNN_DIR} ${FUSEL_CUDNN_FRONTEND_DIR})
  # The frontend is large and only builds graphs, so optimising it would just double its build time.
  set_source_files_properties(${cudnn_source} PROPERTIES COMPILE_OPTIONS -O0
                              COMPILE_DEFINITIONS FUSEL_CUDNN_PATHS="${cudnn_paths}")
endif()
