kernelwire_test(formats SOURCES *.cc DEPS kernelwire_graph_files)
