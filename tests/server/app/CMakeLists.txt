kernelwire_test(host SOURCES *.cc DEPS kernelwire_rpc)
