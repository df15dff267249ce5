file(GLOB sources CONFIGURE_DEPENDS distill/*.cpp)
add_program(fusel-distill ${sources})
