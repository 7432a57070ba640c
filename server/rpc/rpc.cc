#include "server/rpc/rpc.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/fault.h"

namespace kernelwire {
namespace {

using Serialization = grpc::SerializationTraits<google::protobuf::MessageLite>;

}  // namespace

void Rpc::Listen(const Route& route) {
  const std::shared_ptr<Rpc> rpc = route.create(route);
  // Comes on a cancel, at the deadline, and at the normal end, when stopping is harmless.
  void* ended = rpc->Then([&rpc = *rpc](bool /*ok*/) { rpc.cancellation_.request_stop(); });
  rpc->context_.AsyncNotifyWhenDone(ended);
  rpc->Accept(rpc->Then([&rpc = *rpc, ended](bool ok) {
    if (!ok) return delete static_cast<Event*>(ended);  // It never comes for a call not begun.
    rpc.Begin();
    Listen(rpc.route_);
  }));
}

Rpc::Rpc(const Route& route) : route_(route) { ++route_.live_rpcs; }

Rpc::~Rpc() { --route_.live_rpcs; }

void* Rpc::Then(Event event) {
  return new Event(
      [self = shared_from_this(), event = std::move(event)](bool ok) mutable { event(ok); });
}

absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) {
  if (Serialization::Deserialize(&bytes, &message).ok()) return absl::OkStatus();
  return Refuse(Reason::kInvalidValue, "",
                absl::StrCat("the request is not a well-formed ", message.GetTypeName()));
}

absl::StatusOr<grpc::ByteBuffer> Serialize(const google::protobuf::MessageLite& message) {
  grpc::ByteBuffer bytes;
  bool is_owned = false;
  if (Serialization::Serialize(message, &bytes, &is_owned).ok()) return bytes;
  return Refuse(Reason::kLimitExceeded, "", "the reply is too large for one message");
}

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  return {static_cast<grpc::StatusCode>(status.code()), ToRpcMessage(status), ToRpcDetails(status)};
}

}  // namespace kernelwire
