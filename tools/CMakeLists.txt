file(GLOB sources CONFIGURE_DEPENDS distill/*.cpp)
add_program(fusel-distill ${sources})
target_link_libraries(fusel-distill PRIVATE OpenMP::OpenMP_CXX)
target_compile_definitions(fusel-distill PRIVATE ${fusel_definitions})

set(built_with "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
if(FUSEL_MARCH)
  string(APPEND built_with " for ${FUSEL_MARCH}")
endif()
if(FUSEL_CUDA)
  list(JOIN cuda_architectures " " gpus)
  string(APPEND built_with ", and nvcc ${CMAKE_CUDA_COMPILER_VERSION} for ${gpus}")
endif()
set_source_files_properties(distill/version.cpp PROPERTIES COMPILE_DEFINITIONS
  "FUSEL_BUILT_WITH=\"${built_with}\";FUSEL_EIGEN=\"${Eigen3_VERSION}\"")

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/distill/prepare.py ${PROJECT_BINARY_DIR}/bin/fusel-prepare SYMBOLIC)
