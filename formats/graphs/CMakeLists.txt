kernelwire_library(graph_files HEADERS messages SOURCES *.cc DEPS kernelwire_graph)
