file(GLOB sources CONFIGURE_DEPENDS distill/*.cpp)
add_program(fusel-distill ${sources})
target_link_libraries(fusel-distill PRIVATE OpenMP::OpenMP_CXX)
configure_file(distill/prepare.py ${PROJECT_BINARY_DIR}/bin/fusel-prepare COPYONLY)
