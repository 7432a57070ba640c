kernelwire_library(device HEADERS basics SOURCES *.h *.cc
  DEPS absl::btree absl::flat_hash_map absl::flat_hash_set absl::log
       kernelwire_kernels_cpu kernelwire_kernels_cuda)
