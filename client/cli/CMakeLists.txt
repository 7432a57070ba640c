find_package(CLI11 CONFIG REQUIRED)

kernelwire_program(kernelwire HEADERS rpc SOURCES *.cc
  DEPS kernelwire_client kernelwire_plan kernelwire_proto_grpc kernelwire_tensor_files
       absl::log_globals absl::log_initialize CLI11::CLI11)
target_link_options(kernelwire PRIVATE LINKER:--as-needed) # See explain_without_blas.cc.
set_property(SOURCE arguments.cc PROPERTY COMPILE_DEFINITIONS KERNELWIRE_VERSION="${PROJECT_VERSION}")
