kernelwire_program(kernelwire-bench-growth HEADERS messages SOURCES *.cc
  DEPS kernelwire_plan kernelwire_test_support)
