kernelwire_library(client HEADERS rpc SOURCES *.cc
  DEPS kernelwire_graph_files absl::overload absl::synchronization absl::time)
target_link_libraries(kernelwire_client PRIVATE kernelwire_proto_grpc)
