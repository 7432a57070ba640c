find_package(re2 CONFIG REQUIRED)

# Objects, so that the linker keeps the messages that only reflection asks for.
add_library(kernelwire_standard_protos OBJECT)
target_include_directories(kernelwire_standard_protos SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kernelwire_standard_protos PUBLIC protobuf::libprotobuf)
target_compile_options(kernelwire_standard_protos PRIVATE -w)
protobuf_generate(TARGET kernelwire_standard_protos
  PROTOS transport/error_details.proto services/health.proto services/reflection.proto)

kernelwire_library(rpc HEADERS rpc SOURCES *.cc
  DEPS kernelwire_telemetry kernelwire_proto_gateway kernelwire_proto_inference
       kernelwire_standard_protos gRPC::grpc++ OpenSSL::SSL re2::re2)
