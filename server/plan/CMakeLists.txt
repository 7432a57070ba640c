kernelwire_library(plan HEADERS messages SOURCES *.cc DEPS kernelwire_device kernelwire_graph)
