#include "server/rpc/unary_rpc.h"

#include <memory>
#include <utility>

namespace kernelwire {
namespace {

class UnaryRpc final : public Rpc {
 public:
  UnaryRpc(const Route& route, const UnaryHandler& handler) : Rpc(route), handler_(handler) {}

 private:
  void Accept(void* tag) override {
    route().service.RequestAsyncUnary(route().method, &context(), &request_, &writer_,
                                      &route().queue, &route().queue, tag);
  }

  void Begin() override {
    handler_(route(), caller(), request_,
             [this, self = shared_from_this()](absl::StatusOr<grpc::ByteBuffer> reply) {
               if (!reply.ok()) return writer_.FinishWithError(ToGrpc(reply.status()), Then());
               writer_.Finish(*reply, grpc::Status::OK, Then());
             });
  }

  const UnaryHandler& handler_;
  grpc::ByteBuffer request_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer_{&context()};
};

}  // namespace

Route::Factory UnaryFactory(UnaryHandler handler) {
  return [handler = std::move(handler)](const Route& route) {
    return std::make_shared<UnaryRpc>(route, handler);
  };
}

}  // namespace kernelwire
