kernelwire_test(graph SOURCES *.cc DEPS kernelwire_graph)
