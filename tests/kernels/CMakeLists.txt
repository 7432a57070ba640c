kernelwire_test(kernels SOURCES *.cc DEPS kernelwire_kernels_cuda)
