kernelwire_library(device HEADERS basics SOURCES *.h *.cc DEPS kernelwire_kernels_cpu kernelwire_kernels_cuda)
