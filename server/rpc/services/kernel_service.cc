#include "server/rpc/services/kernel_service.h"

#include <utility>

#include "graph/validate/fault.h"
#include "server/rpc/services/call_stream_rpc.h"
#include "server/rpc/transport/unary_rpc.h"

namespace kernelwire {
namespace {

using Reply = Done<grpc::ByteBuffer>;

// A method that answers when it is done.
template <typename Request, typename Response>
Route::Factory Unary(void (Engine::*method)(const Caller&, Request, Done<Response>)) {
  return UnaryCallFactory([method](const Route& route, const Caller& caller,
                                   grpc::ByteBuffer& bytes, Reply reply) {
    Request request;
    if (absl::Status parsed = Parse(bytes, request); !parsed.ok()) return reply(parsed);
    (route.engine.*method)(caller, std::move(request),
                           [reply = std::move(reply)](absl::StatusOr<Response> response) mutable {
                             reply(response.ok() ? Serialize(*response) : response.status());
                           });
  });
}

// A method that answers at once.
template <typename Request, typename Response>
Route::Factory Unary(absl::StatusOr<Response> (Engine::*method)(const Caller&, const Request&)) {
  return ImmediateFactory<Request>(
      [method](const Route& route, const Caller& caller, const Request& request) {
        return (route.engine.*method)(caller, request);
      });
}

// Likewise, of the lease table. These need no admission, so they work under overload.
template <typename Request, typename Response>
Route::Factory Unary(absl::StatusOr<Response> (LeaseTable::*method)(const Caller&,
                                                                    const Request&)) {
  return ImmediateFactory<Request>(
      [method](const Route& route, const Caller& caller, const Request& request) {
        return (route.engine.tensors().leases().*method)(caller, request);
      });
}

grpc::ByteBuffer ToAnswer(absl::StatusOr<v1::ExecuteResponse> result) {
  v1::ExecuteStreamResponse response;
  if (result.ok()) {
    *response.mutable_result() = *std::move(result);
  } else {
    *response.mutable_error() = ToErrorProto(result.status());
  }
  absl::StatusOr<grpc::ByteBuffer> bytes = Serialize(response);
  return bytes.ok() ? *std::move(bytes) : ToAnswer(MarkRunBegan(bytes.status()));
}

absl::StatusOr<StreamedCall> ReadExecuteCall(const ModelRepository& /*models*/,
                                             ParseMessage parse) {
  StreamedCall call{.to_answer = ToAnswer};
  if (absl::Status parsed = parse(*call.request); !parsed.ok()) {
    if (!RetryAfter(parsed)) return parsed;
    call.request = std::move(parsed);  // There was no room for it, which spoils no other call.
  }
  return call;
}

}  // namespace

const google::protobuf::ServiceDescriptor& KernelServiceDescriptor() {
  return *v1::ExecuteRequest::descriptor()->file()->FindServiceByName("KernelService");
}

ServiceDefinition KernelService() {
  return {KernelServiceDescriptor(),
          {
              {"Compile", Unary(&Engine::Compile)},
              {"Bind", Unary(&Engine::Bind)},
              {"Execute", Unary(&Engine::Execute)},
              {"ExecuteStream", CallStreamFactory(ReadExecuteCall)},
              {"Generate", NewGenerateRpc},
              {"Upload", NewUploadRpc},
              {"Download", NewDownloadRpc},
              {"Allocate", Unary(&Engine::Allocate)},
              {"Release", Unary(&LeaseTable::Release)},
              {"OpenLease", Unary(&Engine::OpenLease)},
              {"RenewLease", Unary(&LeaseTable::Renew)},
              {"CloseLease", Unary(&LeaseTable::Close)},
              {"GetModel", Unary(&Engine::GetModel)},
              {"LoadModel", Unary(&Engine::LoadModel)},
              {"UnloadModel", Unary(&Engine::UnloadModel)},
              {"GetServerInfo", Unary(&Engine::GetServerInfo)},
          }};
}

}  // namespace kernelwire
