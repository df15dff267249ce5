# Decides whether to build the CUDA kernels, with which nvcc, and for which GPUs.

# 80 also carries PTX, from which a driver can compile for a later GPU. A driver that is older than
# nvcc refuses that PTX, so each known generation has its own machine code. 90a has TMA and wgmma.
set(FUSEL_CUDA_ARCHITECTURES "80;90a-real;100-real;120-real" CACHE STRING
    "The GPUs to compile for; native is those of this machine")
set(cuda_architectures ${FUSEL_CUDA_ARCHITECTURES})

# CMake's own `native` fails where there is no GPU, and would choose 90 and not 90a.
if(cuda_architectures STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" cuda_architectures "${capabilities}")
  list(REMOVE_DUPLICATES cuda_architectures)
  list(TRANSFORM cuda_architectures REPLACE "(.*)\\.(.)" "\\1\\2-real")
  list(TRANSFORM cuda_architectures REPLACE "^90-" "90a-")
endif()

function(is_nvcc_13 result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 13)
    message(STATUS "fusel: passing over ${nvcc}, as CUDA 13 is needed")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# NVIDIA's packages leave nvcc off the PATH, where a distribution may have an older one.
set(have_nvcc ON)
if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  list(APPEND chosen_nvcc ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
  list(GET chosen_nvcc 0 chosen_nvcc)
  separate_arguments(chosen_nvcc UNIX_COMMAND "${chosen_nvcc}")
  is_nvcc_13(have_nvcc "${chosen_nvcc}")
elseif(FUSEL_CUDA OR NOT DEFINED FUSEL_CUDA)
  file(GLOB toolkits /usr/local/cuda /usr/local/cuda-* /opt/cuda)
  find_program(CMAKE_CUDA_COMPILER nvcc VALIDATOR is_nvcc_13 PATH_SUFFIXES bin
               HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH PATHS ${toolkits})
  if(NOT CMAKE_CUDA_COMPILER)
    set(have_nvcc OFF)
    unset(CMAKE_CUDA_COMPILER CACHE)
  endif()
endif()

if(NOT DEFINED FUSEL_CUDA AND NOT have_nvcc)
  message(STATUS "fusel: there is no nvcc 13, so this build is for the CPU alone")
elseif(NOT DEFINED FUSEL_CUDA AND NOT cuda_architectures)
  message(STATUS "fusel: nvidia-smi lists no usable GPU, so this build is for the CPU alone")
  set(have_nvcc OFF)
endif()
option(FUSEL_CUDA "Build the CUDA kernels" ${have_nvcc})

# The scripts put what the machine lacks of cuDNN into build/cudnn. The losses alone do not need it.
set(fusel_cudnn OFF)
if(FUSEL_CUDA AND NOT FUSEL_PYTHON)
  set(fetched ${PROJECT_SOURCE_DIR}/build/cudnn)
  cmake_path(SET toolkit NORMALIZE "${CMAKE_CUDA_COMPILER}/../..")
  set(places HINTS ${toolkit} PATHS ${fetched} ${fetched}/nvidia/cudnn PATH_SUFFIXES include lib lib64)
  find_path(FUSEL_CUDNN_FRONTEND_DIR cudnn_frontend.h ${places})
  find_path(FUSEL_CUDNN_DIR cudnn_graph.h ${places})
  find_library(FUSEL_CUDNN_LIBRARY libcudnn.so.9 ${places})
  if(FUSEL_CUDNN_FRONTEND_DIR AND FUSEL_CUDNN_DIR)
    set(fusel_cudnn ON)
  else()
    message(STATUS "fusel: without the headers of cuDNN 9 and its frontend, attention is slow")
  endif()
endif()
