#include "server/rpc/transport/unary_rpc.h"

#include <memory>
#include <string>
#include <utility>

namespace kernelwire {
namespace {

template <typename Response>
Response Reread(grpc::ByteBuffer reply) {
  Response response;
  Parse(reply, response).IgnoreError();  // The server has just written it.
  return response;
}

// The id of the tensor, bound plan or lease that a call has made, or else nothing.
std::string CreatedId(const google::protobuf::Descriptor& type, const grpc::ByteBuffer& reply) {
  if (&type == v1::AllocateResponse::descriptor()) {
    return Reread<v1::AllocateResponse>(reply).tensor().tensor_id();
  }
  if (&type == v1::BindResponse::descriptor()) {
    return Reread<v1::BindResponse>(reply).bound_plan_id();
  }
  if (&type == v1::OpenLeaseResponse::descriptor()) {
    return Reread<v1::OpenLeaseResponse>(reply).lease_id();
  }
  return "";
}

class UnaryRpc final : public Rpc {
 public:
  UnaryRpc(const Route& route, const UnaryHandler& handler, bool is_call)
      : Rpc(route), handler_(handler), is_call_(is_call) {}

 private:
  void Begin() override {
    if (is_call_) {
      absl::StatusOr<Quota::Share> place = route().engine.admission().ReserveCall(caller().tenant);
      if (!place.ok()) return Finish(place.status());
      HoldUntilRead(*std::move(place));
    }
    ReadRequest([this](grpc::ByteBuffer& request) {
      handler_(route(), caller(), request,
               [this, self = shared_from_this()](const absl::StatusOr<grpc::ByteBuffer>& reply) {
                 Answer(reply);
               });
    });
  }

  // What a reply names for the first time must not outlive it, if it never leaves.
  void Answer(const absl::StatusOr<grpc::ByteBuffer>& reply) {
    std::string id = reply.ok() ? CreatedId(*route().tally.method.output_type(), *reply) : "";
    if (id.empty()) return Reply(reply);
    Reply(reply, [this, id = std::move(id)](bool is_sent) {
      if (!is_sent) route().engine.tensors().leases().Discard(id);
    });
  }

  const UnaryHandler& handler_;
  const bool is_call_;
};

}  // namespace

Route::Factory UnaryFactory(UnaryHandler handler) {
  return [handler = std::move(handler)](const Route& route) {
    return std::make_shared<UnaryRpc>(route, handler, /*is_call=*/false);
  };
}

Route::Factory UnaryCallFactory(UnaryHandler handler) {
  return [handler = std::move(handler)](const Route& route) {
    return std::make_shared<UnaryRpc>(route, handler, /*is_call=*/true);
  };
}

}  // namespace kernelwire
