# The switches of the build, and the flags that follow from them.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)  # cuBLAS is seldom on the loader's path

option(FUSEL_PYTHON "Build the Python module; pip turns this on" OFF)
include(${CMAKE_CURRENT_LIST_DIR}/find_cuda.cmake)
option(FUSEL_EXAMPLES "Build the programs in tools/ and examples/" ${PROJECT_IS_TOP_LEVEL})
option(FUSEL_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FUSEL_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(FUSEL_INSTALL "Install the library and the programs" ${PROJECT_IS_TOP_LEVEL})
option(FUSEL_UNITY "Compile each module as one file, which is several times as fast" ON)
option(FUSEL_WERROR "Treat compiler warnings as errors" OFF)
option(FUSEL_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(hopper OFF)
if(FUSEL_CUDA AND cuda_architectures MATCHES 90a)
  set(hopper ON)
endif()
set(fusel_definitions FUSEL_CUDA=$<BOOL:${FUSEL_CUDA}> FUSEL_HOPPER=$<BOOL:${hopper}>
                      FUSEL_CUDNN=$<BOOL:${fusel_cudnn}>)

# AVX2 makes the CPU kernels several times as fast, and unlike -march=native it travels.
if(NOT DEFINED FUSEL_MARCH AND NOT CMAKE_CROSSCOMPILING)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("avx2"); }]] FUSEL_HAVE_AVX2)
endif()
if(FUSEL_HAVE_AVX2)
  set(march x86-64-v3)
endif()
set(FUSEL_MARCH "${march}" CACHE STRING "-march for the CPU kernels; empty for the compiler's own")

if(FUSEL_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

function(fusel_warnings target)
  # In a unity build GCC takes each source for a header, and warns of its anonymous namespace.
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${FUSEL_WERROR}>:-Werror>
    $<$<AND:$<CXX_COMPILER_ID:GNU>,$<BOOL:${FUSEL_UNITY}>>:-Wno-subobject-linkage>)
endfunction()

function(add_program name)
  find_package(CLI11 REQUIRED)
  add_executable(${name} ${ARGN})
  target_compile_definitions(${name} PRIVATE FUSEL_VERSION="${PROJECT_VERSION}")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tools)
  target_link_libraries(${name} PRIVATE fusel::fusel CLI11::CLI11 fmt::fmt
                                        nlohmann_json::nlohmann_json)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                                           UNITY_BUILD ${FUSEL_UNITY} UNITY_BUILD_BATCH_SIZE 10)
  fusel_warnings(${name})
endfunction()
