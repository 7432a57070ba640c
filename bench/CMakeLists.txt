add_library(kernelwire_bench MODULE)
kernelwire_fill_target(kernelwire_bench HEADERS messages SOURCES harness/compiled_graph.cc
  DEPS kernelwire_engine)
# It is loaded beside PyTorch, which has a CUDA runtime of its own.
target_link_options(kernelwire_bench PRIVATE -Wl,--exclude-libs,ALL)

kernelwire_program(kernelwire-bench-client HEADERS messages SOURCES harness/client/*.cc
  DEPS kernelwire_client absl::flags absl::flags_parse)
add_subdirectory(suites/growth)
