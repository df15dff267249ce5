file(GLOB sources CONFIGURE_DEPENDS distill/*.cpp)
add_program(fusel-distill ${sources})

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/distill/prepare.py ${PROJECT_BINARY_DIR}/bin/fusel-prepare SYMBOLIC)
