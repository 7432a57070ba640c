kernelwire_test(attention SOURCES *.cc DEPS kernelwire_plan)
