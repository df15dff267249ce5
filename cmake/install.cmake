# The relocatable package, and CPack's archive and .deb of it.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fusel)
get_target_property(library_type fusel TYPE)

install(TARGETS fusel EXPORT fusel-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES fusel.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/fusel)
foreach(module ${modules})
  file(GLOB headers CONFIGURE_DEPENDS ${module}/*.h)
  install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/fusel/${module})
endforeach()
install(FILES LICENSE README.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(FUSEL_EXAMPLES)
  file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(fusel-compare fusel-distill PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
  install(TARGETS fusel-compare fusel-distill)
  # The script finds its modules beside itself, so the command is a link to it.
  install(PROGRAMS tools/distill/prepare.py DESTINATION ${CMAKE_INSTALL_DATADIR}/fusel)
  install(DIRECTORY tools/distill/fusel_prepare DESTINATION ${CMAKE_INSTALL_DATADIR}/fusel
          PATTERN __pycache__ EXCLUDE)
  file(RELATIVE_PATH to_script ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/fusel/prepare.py)
  file(CREATE_LINK ${to_script} ${PROJECT_BINARY_DIR}/fusel-prepare SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/fusel-prepare TYPE BIN)
endif()

install(EXPORT fusel-targets NAMESPACE fusel:: DESTINATION ${config_dir})
configure_file(cmake/fusel-config.cmake.in fusel-config.cmake @ONLY)
write_basic_package_version_file(fusel-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/fusel-config.cmake
              ${PROJECT_BINARY_DIR}/fusel-config-version.cmake DESTINATION ${config_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ DEB)
  set(CPACK_PACKAGE_CONTACT "The fusel authors")
  set(CPACK_PACKAGE_VENDOR ${CPACK_PACKAGE_CONTACT})
  set(CPACK_PACKAGE_DESCRIPTION "The C++ library, its headers and its programs.")
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS libfmt-dev)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  include(CPack)
endif()
