find_package(benchmark REQUIRED)
find_package(CLI11 REQUIRED)

add_executable(fusel-bench main.cpp measure.cpp overheads.cpp workloads.cpp)
target_compile_definitions(fusel-bench PRIVATE ${fusel_definitions})
target_link_libraries(fusel-bench PRIVATE fusel::fusel benchmark::benchmark CLI11::CLI11 fmt::fmt
                                          $<$<BOOL:${FUSEL_CUDA}>:CUDA::cudart_static>)
set_target_properties(fusel-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
fusel_warnings(fusel-bench)
