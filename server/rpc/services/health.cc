#include "server/rpc/services/health.h"

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "server/rpc/services/kernel_service.h"
#include "server/rpc/transport/unary_rpc.h"
#include "services/health.pb.h"

namespace kernelwire {
namespace {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

// Unlike the server and its service, this goes on serving while the server drains.
constexpr std::string_view kLiveness = "liveness";

Response::ServingStatus StatusOf(const Route& route, std::string_view service) {
  if (!service.empty() && service != kLiveness &&
      service != KernelServiceDescriptor().full_name()) {
    return Response::SERVICE_UNKNOWN;
  }
  const bool serves =
      route.engine.health().ok() && (service == kLiveness || !route.not_serving.stop_requested());
  return serves ? Response::SERVING : Response::NOT_SERVING;
}

grpc::ByteBuffer Answer(Response::ServingStatus status) {
  Response response;
  response.set_status(status);
  return *Serialize(response);
}

void Check(const Route& route, const Caller& /*caller*/, grpc::ByteBuffer& bytes,
           Done<grpc::ByteBuffer> reply) {
  Request request;
  if (absl::Status parsed = Parse(bytes, request); !parsed.ok()) return reply(std::move(parsed));
  const Response::ServingStatus status = StatusOf(route, request.service());
  if (status == Response::SERVICE_UNKNOWN) return reply(absl::NotFoundError("no such service"));
  reply(Answer(status));
}

// A server stops serving once and for good, so a watch ends then, with the news if there is any.
class WatchRpc final : public Rpc {
 public:
  using Rpc::Rpc;

 private:
  void Begin() override {
    ReadRequest([this](grpc::ByteBuffer& bytes) {
      Request request;
      if (absl::Status parsed = Parse(bytes, request); !parsed.ok()) return Finish(parsed);
      sent_ = StatusOf(route(), request.service());
      if (sent_ == Response::SERVING) service_ = request.service();
      Write(Answer(sent_), [this](bool /*ok*/) { AwaitStop(); });
    });
  }

  void AwaitStop() {
    on_stop_.emplace(route().not_serving, [this, weak = weak_from_this()] {
      if (const std::shared_ptr<Rpc> alive = weak.lock()) {
        const bool has_news = sent_ == Response::SERVING && StatusOf(route(), service_) != sent_;
        has_news ? Reply(Answer(Response::NOT_SERVING)) : Finish(absl::OkStatus());
      }
    });
  }

  Response::ServingStatus sent_ = Response::UNKNOWN;
  std::string service_;  // Kept only if it is one of ours, and so short.
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
};

}  // namespace

ServiceDefinition HealthService() {
  return {*Request::descriptor()->file()->FindServiceByName("Health"),
          {{"Check", UnaryFactory(Check)},
           {"Watch", [](const Route& route) { return std::make_shared<WatchRpc>(route); }}},
          /*is_public=*/true};
}

}  // namespace kernelwire
