kernelwire_library(test_support HEADERS messages SOURCES sketch.cc DEPS kernelwire_graph)
