#pragma once

#include <deque>
#include <string>

#include "google/protobuf/descriptor.h"
#include "grpcpp/impl/service_type.h"

namespace kernelwire {

// A service on completion queues, with messages as bytes: we parse them, so that a malformed one is
// refused like any other bad request. Methods are numbered as in the descriptor.
//
// To gRPC each is a two-way stream, which is the same on the wire. It would otherwise take in a
// whole request, of up to a gigabyte, before it told us who was calling.
class RawService final : public grpc::Service {
 public:
  explicit RawService(const google::protobuf::ServiceDescriptor& descriptor);

  using Service::RequestAsyncBidiStreaming;

 private:
  std::deque<std::string> paths_;  // gRPC keeps pointers to them.
};

}  // namespace kernelwire
