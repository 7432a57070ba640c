kernelwire_program(kernelwire-server HEADERS rpc SOURCES *.cc
  DEPS kernelwire_engine kernelwire_proto_grpc gRPC::grpc++_reflection
       absl::flags absl::flags_parse absl::flags_usage absl::log absl::log_initialize)
set_property(SOURCE flags.cc PROPERTY COMPILE_DEFINITIONS KERNELWIRE_VERSION="${PROJECT_VERSION}")
