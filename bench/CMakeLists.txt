find_package(benchmark REQUIRED)

add_program(fusel-bench main.cpp measure.cpp overheads.cpp workloads.cpp)
target_compile_definitions(fusel-bench PRIVATE ${fusel_definitions})
target_link_libraries(fusel-bench PRIVATE benchmark::benchmark
                                          $<$<BOOL:${FUSEL_CUDA}>:CUDA::cudart_static>)

add_program(fusel-forward forward.cpp)

if(TARGET CUDA::cupti)
  add_library(fusel-kernel-times MODULE kernel_times.cpp)
  target_link_libraries(fusel-kernel-times PRIVATE CUDA::cupti)
  set_target_properties(fusel-kernel-times PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  fusel_warnings(fusel-kernel-times)
endif()
