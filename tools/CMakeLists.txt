file(GLOB sources CONFIGURE_DEPENDS distill/*.cpp)
add_program(fusel-distill ${sources})
# Only its headers are used, so that a wheel needs no library of it.
find_path(FUSEL_TOML_DIR toml++/toml.h REQUIRED DOC "The folder of toml++, from libtomlplusplus-dev")
target_include_directories(fusel-distill SYSTEM PRIVATE ${FUSEL_TOML_DIR})

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/distill/prepare.py ${PROJECT_BINARY_DIR}/bin/fusel-prepare SYMBOLIC)
