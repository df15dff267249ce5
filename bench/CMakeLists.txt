find_package(benchmark REQUIRED)

add_program(fusel-bench main.cpp measure.cpp overheads.cpp workloads.cpp)
target_compile_definitions(fusel-bench PRIVATE ${fusel_definitions})
target_link_libraries(fusel-bench PRIVATE benchmark::benchmark
                                          $<$<BOOL:${FUSEL_CUDA}>:CUDA::cudart_static>)
