kernelwire_test(device SOURCES *.cc DEPS kernelwire_device)
