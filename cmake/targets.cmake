# These functions take the files that match SOURCES, in the current folder and those below it, and
# the name of one of the sets of precompiled HEADERS in precompiled/. EXCLUDE names files to leave out.

# kernelwire_library(NAME HEADERS set SOURCES glob... [DEPS target...]) makes kernelwire_NAME.
function(kernelwire_library name)
  add_library(kernelwire_${name} STATIC)
  kernelwire_fill_target(kernelwire_${name} ${ARGN})
endfunction()

# kernelwire_program(NAME HEADERS set SOURCES glob... [DEPS target...]) makes build/bin/NAME.
function(kernelwire_program name)
  add_executable(${name})
  kernelwire_fill_target(${name} ${ARGN})
endfunction()

# kernelwire_test(NAME SOURCES glob... [DEPS target...]) makes the GoogleTest program NAME_test.
function(kernelwire_test name)
  kernelwire_program(${name}_test HEADERS testing ${ARGN})
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE GTest::gmock_main)
endfunction()

function(kernelwire_fill_target target)
  cmake_parse_arguments(arg "" "HEADERS" "SOURCES;EXCLUDE;DEPS" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${arg_SOURCES})
  list(TRANSFORM arg_EXCLUDE PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  list(REMOVE_ITEM sources ${arg_EXCLUDE})
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${target} PUBLIC kernelwire_base ${arg_DEPS})
  target_precompile_headers(${target} REUSE_FROM kernelwire_precompiled_${arg_HEADERS})
endfunction()
