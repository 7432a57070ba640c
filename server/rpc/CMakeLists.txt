add_library(kernelwire_health_proto STATIC)
target_include_directories(kernelwire_health_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kernelwire_health_proto PUBLIC protobuf::libprotobuf)
target_compile_options(kernelwire_health_proto PRIVATE -w)
protobuf_generate(TARGET kernelwire_health_proto PROTOS health.proto)

kernelwire_program(kernelwire-server HEADERS rpc SOURCES *.cc
  DEPS kernelwire_engine kernelwire_health_proto gRPC::grpc++ gRPC::grpc++_reflection
       absl::flags absl::flags_parse absl::flags_usage absl::log absl::log_initialize)
set_property(SOURCE flags.cc PROPERTY COMPILE_DEFINITIONS KERNELWIRE_VERSION="${PROJECT_VERSION}")
