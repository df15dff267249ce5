# The built-in text is the project's own docs and library, as they were at configure time.
file(GLOB_RECURSE texts ../docs/*.md ../autograd/* ../losses/* ../nn/* ../ops/* ../tensor/*)
set(builtin_text "")
foreach(path ${texts})
  file(READ ${path} content)
  string(APPEND builtin_text "${content}")
endforeach()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/builtin_text.cpp
     "extern const char* const builtin_text = R\"fusel_text(${builtin_text})fusel_text\";\n")

add_program(fusel-minimal minimal.cpp)
add_program(fusel-tour tour.cpp)
add_program(fusel-compare compare/corpus.cpp compare/main.cpp compare/report.cpp
            compare/training.cpp ${CMAKE_CURRENT_BINARY_DIR}/builtin_text.cpp)
