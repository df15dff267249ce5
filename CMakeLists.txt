cmake_minimum_required(VERSION 3.25)
project(fusel VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "Tensors, autograd and fused losses for distilling language models")

include(cmake/options.cmake)

find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(MPI QUIET COMPONENTS CXX)  # only its header: the library is loaded at run time
find_path(FUSEL_XXHASH_DIR xxhash.h REQUIRED DOC "The folder of xxhash.h, from libxxhash-dev")

# A module's own headers are its public interface. Those in its subfolders are private.
set(include_dir ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${include_dir}/fusel)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/fusel.h ${include_dir}/fusel/fusel.h SYMBOLIC)
file(STRINGS cmake/modules.txt modules REGEX "^[a-z]+:")
list(TRANSFORM modules REPLACE ":.*" "")
set(sources)
foreach(module ${modules})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${module} ${include_dir}/fusel/${module} SYMBOLIC)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${module}/*.cpp ${module}/*.cu)
  list(APPEND sources ${found})
  # A file of kernels takes long enough to stand alone.
  list(FILTER found EXCLUDE REGEX "/${module}/kernels/")
  set_source_files_properties(${found} PROPERTIES UNITY_GROUP ${module})
endforeach()

set(cuda_sources ${sources})
list(FILTER cuda_sources INCLUDE REGEX "\\.cu$")
list(FILTER sources EXCLUDE REGEX "\\.cu$|/cudnn_attention")
if(FUSEL_CUDA)
  list(FILTER sources EXCLUDE REGEX "_none\\.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "/cuda/[^/]*$")
endif()

add_library(fusel ${sources})
add_library(fusel::fusel ALIAS fusel)
target_compile_features(fusel PUBLIC cxx_std_20)
target_include_directories(fusel PUBLIC $<BUILD_INTERFACE:${include_dir}>)
target_include_directories(fusel SYSTEM PRIVATE ${FUSEL_XXHASH_DIR} ${MPI_CXX_INCLUDE_DIRS})
target_compile_definitions(fusel PRIVATE ${fusel_definitions})
# Without the first two flags GCC vectorises no loop that has a comparison or a square root.
target_compile_options(fusel PRIVATE -fno-trapping-math -fno-math-errno -ffp-contract=fast
                                     $<$<BOOL:${FUSEL_MARCH}>:-march=${FUSEL_MARCH}>
                                     $<$<CONFIG:>:-O3>)  # in a project that names no build type
target_link_libraries(fusel PRIVATE fmt::fmt OpenMP::OpenMP_CXX $<BUILD_INTERFACE:Eigen3::Eigen>
                                    $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_target_properties(fusel PROPERTIES POSITION_INDEPENDENT_CODE ON VERSION ${PROJECT_VERSION}
                                       SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(fusel PROPERTIES UNITY_BUILD ${FUSEL_UNITY} UNITY_BUILD_MODE GROUP)
fusel_warnings(fusel)

set(built_with "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
if(FUSEL_MARCH)
  string(APPEND built_with " for ${FUSEL_MARCH}")
endif()
if(FUSEL_CUDA)
  list(JOIN cuda_architectures " " gpus)
  string(APPEND built_with ", and nvcc ${CMAKE_CUDA_COMPILER_VERSION} for ${gpus}")
endif()
set_source_files_properties(train/version.cpp PROPERTIES COMPILE_DEFINITIONS
  "FUSEL_BUILT_WITH=\"${built_with}\";FUSEL_EIGEN=\"${Eigen3_VERSION}\"")

if(FUSEL_CUDA)
  include(cmake/cuda.cmake)
else()
  target_compile_definitions(fusel PRIVATE FUSEL_WHY_NO_CUDA="${FUSEL_WHY_NO_CUDA}")
endif()
if(FUSEL_EXAMPLES OR FUSEL_PYTHON)
  add_subdirectory(tools)
endif()
if(FUSEL_EXAMPLES)
  add_subdirectory(examples)
endif()
if(FUSEL_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(FUSEL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(FUSEL_PYTHON)
  add_subdirectory(python)
endif()
if(FUSEL_INSTALL)
  include(cmake/install.cmake)
endif()
