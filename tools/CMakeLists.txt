file(GLOB sources CONFIGURE_DEPENDS distill/*.cpp)
add_program(fusel-distill ${sources})
configure_file(distill/prepare.py ${PROJECT_BINARY_DIR}/bin/fusel-prepare COPYONLY)
