find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(fusel-minimal minimal.cpp)
target_link_libraries(fusel-minimal PRIVATE fusel::fusel)
fusel_warnings(fusel-minimal)

# The built-in text is the project's own docs and library, as they were at configure time.
file(GLOB_RECURSE texts ../docs/*.md ../autograd/* ../losses/* ../nn/* ../ops/* ../tensor/*)
set(builtin_text "")
foreach(path ${texts})
  file(READ ${path} content)
  string(APPEND builtin_text "${content}")
endforeach()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/builtin_text.cpp
     "extern const char* const builtin_text = R\"fusel_text(${builtin_text})fusel_text\";\n")

add_executable(fusel-compare compare/corpus.cpp compare/main.cpp compare/report.cpp
               compare/training.cpp ${CMAKE_CURRENT_BINARY_DIR}/builtin_text.cpp)
target_link_libraries(fusel-compare PRIVATE fusel::fusel CLI11::CLI11 fmt::fmt
                                            nlohmann_json::nlohmann_json)
fusel_warnings(fusel-compare)

set_target_properties(fusel-compare fusel-minimal PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
