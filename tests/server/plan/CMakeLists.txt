kernelwire_test(plan SOURCES *.cc DEPS kernelwire_plan)
