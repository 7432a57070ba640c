kernelwire_library(engine HEADERS messages SOURCES *.cc
  DEPS kernelwire_plan kernelwire_graph_files kernelwire_tensor_files absl::log OpenSSL::Crypto)
