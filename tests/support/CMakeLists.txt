kernelwire_library(test_support HEADERS messages SOURCES *.cc DEPS kernelwire_graph)
