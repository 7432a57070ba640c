kernelwire_test(plan SOURCES *.cc DEPS kernelwire_plan kernelwire_test_support)
