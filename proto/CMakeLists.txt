file(GLOB protos CONFIGURE_DEPENDS kernelwire/v1/*.proto)

add_library(kernelwire_proto STATIC)
target_include_directories(kernelwire_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(kernelwire_proto PUBLIC protobuf::libprotobuf)
protobuf_generate(TARGET kernelwire_proto PROTOS ${protos})
target_precompile_headers(kernelwire_proto PRIVATE
  <google/protobuf/descriptor.pb.h> <google/protobuf/generated_message_tctable_impl.h>)
target_compile_options(kernelwire_proto PRIVATE -w)

# The service's stubs are a target of their own, so that only its users see gRPC.
add_library(kernelwire_proto_grpc STATIC)
target_link_libraries(kernelwire_proto_grpc PUBLIC kernelwire_proto gRPC::grpc++)
target_compile_options(kernelwire_proto_grpc PRIVATE -w)
protobuf_generate(
  TARGET kernelwire_proto_grpc
  PROTOS ${CMAKE_CURRENT_SOURCE_DIR}/kernelwire/v1/service.proto
  LANGUAGE grpc
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")

# Only the server links it, because a client's program may hold Triton's copy of these messages.
add_library(kernelwire_proto_inference STATIC)
target_link_libraries(kernelwire_proto_inference PUBLIC kernelwire_proto)
target_compile_options(kernelwire_proto_inference PRIVATE -w)
protobuf_generate(
  TARGET kernelwire_proto_inference PROTOS ${CMAKE_CURRENT_SOURCE_DIR}/inference/inference.proto)

add_library(kernelwire_proto_gateway STATIC)
target_link_libraries(kernelwire_proto_gateway PUBLIC kernelwire_proto)
target_compile_options(kernelwire_proto_gateway PRIVATE -w)
protobuf_generate(
  TARGET kernelwire_proto_gateway PROTOS ${CMAKE_CURRENT_SOURCE_DIR}/gateway/gateway.proto)
