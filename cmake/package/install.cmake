# `cmake --install` gives the C++ client, for find_package(kernelwire).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(libraries client graph_files graph proto proto_grpc base)
foreach(library ${libraries})
  set_target_properties(kernelwire_${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS kernelwire_${library} EXPORT kernelwire
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()

# A program must mangle templates as these libraries and Abseil do; see settings.cmake.
target_compile_options(kernelwire_base INTERFACE
  $<INSTALL_INTERFACE:$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-fclang-abi-compat=17>>)

configure_file(${CMAKE_CURRENT_LIST_DIR}/install_headers.cmake.in install_headers.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/install_headers.cmake)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kernelwire)
install(EXPORT kernelwire NAMESPACE kernelwire:: FILE kernelwire-targets.cmake
  DESTINATION ${package_folder})
configure_file(${CMAKE_CURRENT_LIST_DIR}/kernelwire-config.cmake.in package/kernelwire-config.cmake @ONLY)
write_basic_package_version_file(package/kernelwire-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})
