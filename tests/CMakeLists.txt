find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fusel-tests ${sources})
target_link_libraries(fusel-tests PRIVATE fusel::fusel GTest::gtest_main fmt::fmt
                                          $<$<BOOL:${FUSEL_CUDA}>:CUDA::cudart_static>)
set_target_properties(fusel-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                                             UNITY_BUILD ${FUSEL_UNITY})
target_compile_definitions(fusel-tests PRIVATE ${fusel_definitions}
                                               FUSEL_STORED="${CMAKE_CURRENT_SOURCE_DIR}/stored")
fusel_warnings(fusel-tests)

# Optimising the tests would triple their build time; only the oracle has loops that need it. It
# calls nothing of fusel's, so the sanitizers would only slow it.
target_compile_options(fusel-tests PRIVATE -O0)
set_source_files_properties(oracle.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
gtest_discover_tests(fusel-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

if(TARGET fusel-compare)
  add_test(NAME Minimal.Learns
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/minimal_test.sh $<TARGET_FILE:fusel-minimal>)
  add_test(NAME OwnStudent.LearnsAndResumes
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/own_student_test.sh $<TARGET_FILE:fusel-own-student>)
  add_program(fusel-own-divergence ../examples/own_divergence.cpp)
  target_link_libraries(fusel-own-divergence PRIVATE GTest::gtest_main)
  add_test(NAME OwnDivergence.PassesItsTests COMMAND fusel-own-divergence)
  add_test(NAME Tour.Runs COMMAND fusel-tour)
  add_test(NAME Compare.CommandLine
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/compare_test.sh $<TARGET_FILE:fusel-compare>)
endif()

# Alone it checks little. tests/python/test_ranks.py starts it on two and three ranks.
add_program(fusel-rank-tests ranks/ranks_test.cpp)
target_link_libraries(fusel-rank-tests PRIVATE GTest::gtest)
target_compile_options(fusel-rank-tests PRIVATE -O0)
add_test(NAME Ranks.Alone COMMAND fusel-rank-tests cpu)

add_executable(fusel-logits tools/logits.cpp)
target_link_libraries(fusel-logits PRIVATE fusel::fusel)
set_target_properties(fusel-logits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
fusel_warnings(fusel-logits)

# Always compiled, so that it does not rot. scripts/fuzz links it with libFuzzer.
add_library(fusel-fuzz OBJECT fuzz/fuzz.cpp)
target_link_libraries(fusel-fuzz PRIVATE fusel::fusel nlohmann_json::nlohmann_json)
fusel_warnings(fusel-fuzz)
