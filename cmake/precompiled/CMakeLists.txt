# Parsing Protobuf's and Abseil's headers takes ten times as long as compiling a typical file of
# ours, so each layer shares a precompiled set. Files still include all that they use.

set(empty ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
file(CONFIGURE OUTPUT ${empty} CONTENT "")

function(precompile name)
  add_library(kernelwire_precompiled_${name} STATIC ${empty})
  target_link_libraries(kernelwire_precompiled_${name} PRIVATE absl::base ${ARGN})
  target_precompile_headers(kernelwire_precompiled_${name}
    PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}/${name}.h>)
endfunction()

precompile(basics)
precompile(messages kernelwire_proto)
precompile(rpc kernelwire_proto_grpc)
precompile(testing kernelwire_proto)
target_compile_options(kernelwire_precompiled_testing PRIVATE -O0)
