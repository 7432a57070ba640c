kernelwire_library(plan HEADERS messages
  SOURCES *.cc cpu/*.cc cuda/*.cc DEPS kernelwire_device kernelwire_graph)
