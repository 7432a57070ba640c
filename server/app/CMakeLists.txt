# All but main(), so that tests can serve on a device of their own.
kernelwire_library(app HEADERS rpc SOURCES *.cc EXCLUDE main.cc
  DEPS kernelwire_rpc absl::flags absl::flags_parse absl::flags_usage)
kernelwire_program(kernelwire-server HEADERS rpc SOURCES main.cc
  DEPS kernelwire_app kernelwire_standard_protos)

# Any thread may read a burst into gRPC's buffers. Glibc's malloc would keep each thread's peak, or
# else pay page faults for every chunk; TCMalloc's threads share what is freed. A sanitizer brings
# its own allocator.
if(NOT KERNELWIRE_SANITIZER)
  find_library(KERNELWIRE_TCMALLOC tcmalloc_minimal REQUIRED)
  target_link_libraries(kernelwire_app INTERFACE ${KERNELWIRE_TCMALLOC})
endif()

set_property(SOURCE flags.cc PROPERTY COMPILE_DEFINITIONS KERNELWIRE_VERSION="${PROJECT_VERSION}")
