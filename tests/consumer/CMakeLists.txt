# A user's project. scripts/test-install copies it out of the checkout, beside minimal.cpp.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

if(FUSEL_URL)
  include(FetchContent)
  FetchContent_Declare(fusel GIT_REPOSITORY ${FUSEL_URL} GIT_TAG main)
  FetchContent_MakeAvailable(fusel)
else()
  find_package(fusel 0.1 REQUIRED)
endif()
add_executable(minimal ../minimal.cpp)
target_link_libraries(minimal PRIVATE fusel::fusel)

if(TARGET fusel-tests OR CMAKE_BUILD_TYPE OR CMAKE_CXX_FLAGS MATCHES "-march")
  message(FATAL_ERROR "fusel's own settings have leaked")
endif()
add_library(flags OBJECT flags.cpp)
target_link_libraries(flags PRIVATE fusel::fusel)
