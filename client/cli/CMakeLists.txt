kernelwire_program(kernelwire HEADERS rpc SOURCES *.cc
  DEPS kernelwire_client kernelwire_proto_grpc kernelwire_tensor_files absl::log_globals absl::log_initialize)
set_property(SOURCE main.cc PROPERTY COMPILE_DEFINITIONS KERNELWIRE_VERSION="${PROJECT_VERSION}")
