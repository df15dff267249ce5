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

function(is_new_enough result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    message(STATUS "fusel: passing over ${nvcc}, as CUDA 12.8 or later is needed")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# NVIDIA's packages leave nvcc off the PATH, where a distribution may have an older one.
set(have_nvcc ON)
if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  list(APPEND chosen_nvcc ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
  list(GET chosen_nvcc 0 chosen_nvcc)
  separate_arguments(chosen_nvcc UNIX_COMMAND "${chosen_nvcc}")
  is_new_enough(have_nvcc "${chosen_nvcc}")
elseif(FUSEL_CUDA OR NOT DEFINED FUSEL_CUDA)
  file(GLOB toolkits /usr/local/cuda /usr/local/cuda-* /opt/cuda)
  find_program(CMAKE_CUDA_COMPILER nvcc VALIDATOR is_new_enough PATH_SUFFIXES bin
               HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH PATHS ${toolkits})
  if(NOT CMAKE_CUDA_COMPILER)
    set(have_nvcc OFF)
    unset(CMAKE_CUDA_COMPILER CACHE)
  endif()
endif()

# pip hides these messages, so the library repeats the reason when it is asked for a GPU.
set(why_no_cuda "FUSEL_CUDA was off")
if(NOT DEFINED FUSEL_CUDA AND NOT (have_nvcc AND cuda_architectures))
  set(why_no_cuda "no nvcc 12.8 or later was found")
  if(have_nvcc)
    set(why_no_cuda "nvidia-smi listed no usable GPU")
  endif()
  message(STATUS "fusel: this build is for the CPU alone, as ${why_no_cuda}")
  set(have_nvcc OFF)
endif()
set(FUSEL_WHY_NO_CUDA ${why_no_cuda} CACHE STRING "Said by a build without CUDA")
mark_as_advanced(FUSEL_WHY_NO_CUDA)
option(FUSEL_CUDA "Build the CUDA kernels" ${have_nvcc})

set(fusel_cudnn OFF)
if(FUSEL_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's test of the compiler
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  include(${CMAKE_CURRENT_LIST_DIR}/find_cudnn.cmake)
endif()
