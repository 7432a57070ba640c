kernelwire_test(engine SOURCES *.cc DEPS kernelwire_engine kernelwire_test_support)
