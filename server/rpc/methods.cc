#include "server/rpc/methods.h"

#include <functional>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace kernelwire {
namespace {

using Reply = Done<grpc::ByteBuffer>;
using Handler = std::function<void(Engine&, const Caller&, grpc::ByteBuffer&, Reply)>;

class UnaryRpc final : public Rpc {
 public:
  UnaryRpc(const Route& route, const Handler& handler) : Rpc(route), handler_(handler) {}

 private:
  void Accept(void* tag) override {
    route().service.RequestAsyncUnary(route().method, &context(), &request_, &writer_,
                                      &route().queue, &route().queue, tag);
  }

  void Begin() override {
    handler_(route().engine, caller(), request_,
             [this, self = shared_from_this()](absl::StatusOr<grpc::ByteBuffer> reply) {
               if (!reply.ok()) return writer_.FinishWithError(ToGrpc(reply.status()), Then());
               writer_.Finish(*reply, grpc::Status::OK, Then());
             });
  }

  const Handler& handler_;
  grpc::ByteBuffer request_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer_{&context()};
};

Route::Factory UnaryFactory(Handler handler) {
  return [handler = std::move(handler)](const Route& route) {
    return std::make_shared<UnaryRpc>(route, handler);
  };
}

// A method that answers when it is done.
template <typename Request, typename Response>
Route::Factory Unary(void (Engine::*method)(const Caller&, Request, Done<Response>)) {
  return UnaryFactory(
      [method](Engine& engine, const Caller& caller, grpc::ByteBuffer& bytes, Reply reply) {
        Request request;
        if (absl::Status parsed = Parse(bytes, request); !parsed.ok()) return reply(parsed);
        (engine.*method)(caller, std::move(request),
                         [reply = std::move(reply)](absl::StatusOr<Response> response) mutable {
                           reply(response.ok() ? Serialize(*response) : response.status());
                         });
      });
}

// A method that answers at once.
template <typename Request, typename Response>
Route::Factory Unary(absl::StatusOr<Response> (Engine::*method)(const Caller&, const Request&)) {
  return UnaryFactory(
      [method](Engine& engine, const Caller& caller, grpc::ByteBuffer& bytes, Reply reply) {
        Request request;
        if (absl::Status parsed = Parse(bytes, request); !parsed.ok()) return reply(parsed);
        const absl::StatusOr<Response> response = (engine.*method)(caller, request);
        reply(response.ok() ? Serialize(*response) : response.status());
      });
}

}  // namespace

Route::Factory FactoryFor(std::string_view method) {
  const absl::flat_hash_map<std::string_view, Route::Factory> factories = {
      {"Compile", Unary(&Engine::Compile)},
      {"Bind", Unary(&Engine::Bind)},
      {"Execute", Unary(&Engine::Execute)},
      {"ExecuteStream", NewExecuteStreamRpc},
      {"Upload", NewUploadRpc},
      {"Download", NewDownloadRpc},
      {"Allocate", Unary(&Engine::Allocate)},
      {"Release", Unary(&Engine::Release)},
      {"OpenLease", Unary(&Engine::OpenLease)},
      {"RenewLease", Unary(&Engine::RenewLease)},
      {"CloseLease", Unary(&Engine::CloseLease)},
      {"GetServerInfo", Unary(&Engine::GetServerInfo)},
  };
  return factories.at(method);
}

}  // namespace kernelwire
