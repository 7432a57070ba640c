#include "server/rpc/server.h"

#include <thread>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "server/rpc/services/gateway_service.h"
#include "server/rpc/services/health.h"
#include "server/rpc/services/inference_service.h"
#include "server/rpc/services/kernel_service.h"
#include "server/rpc/services/reflection.h"
#include "server/rpc/transport/transport_limits.h"
#include "server/telemetry/metrics.h"

namespace kernelwire {
namespace {

constexpr std::chrono::seconds kShutdownGrace(1);
// RPCs of one method that may arrive between two turns of the queue without being parked.
constexpr int kListenersPerRoute = 16;

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Engine& engine, Log& log,
                                                      const Options& options) {
  ABSL_ASSIGN_OR_RETURN(Access access, Access::Create(options.access));
  auto server = absl::WrapUnique(new Server(engine, log, std::move(access), options));
  const std::string address = options.address.ToString();
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, server->access_.credentials(), &server->address_.port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  ApplyLimits(engine.options().limits, builder);
  // A small compressed message could stand for a huge one, and tensors hardly compress.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  std::vector definitions = {KernelService(), InferenceService(),
                             GatewayService(options.gateway_model), HealthService()};
  for (ServiceDefinition& each : ReflectionServices(definitions))
    definitions.push_back(std::move(each));
  for (const ServiceDefinition& definition : definitions) {
    builder.RegisterService(&server->services_.emplace_back(definition.descriptor));
  }
  server->queue_ = builder.AddCompletionQueue();

  server->server_ = builder.BuildAndStart();
  if (server->server_ == nullptr) return options.address.CannotListenError();
  for (size_t i = 0; i < definitions.size(); ++i) {
    server->Listen(server->services_[i], definitions[i], *server->queue_);
  }
  server->threads_.emplace(*server->queue_, engine, options.threads, options.spin);
  return server;
}

Server::Server(Engine& engine, Log& log, Access access, const Options& options)
    : engine_(engine),
      log_(log),
      access_(std::move(access)),
      address_(options.address),
      recorder_(log) {}

Server::~Server() {
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
  // An RPC may start operations for as long as it lives, and a closed queue takes none.
  while (live_rpcs_ > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (queue_ != nullptr) queue_->Shutdown();
}

std::string Server::Metrics() const { return FormatMetrics(engine_, recorder_, log_, serving()); }

void Server::Listen(RawService& service, const ServiceDefinition& definition,
                    grpc::ServerCompletionQueue& queue) {
  for (int method = 0; method < definition.descriptor.method_count(); ++method) {
    routes_.push_back(
        {.service = service,
         .method = method,
         .queue = queue,
         .engine = engine_,
         .access = access_,
         .is_public = definition.is_public,
         .recorder = recorder_,
         .tally = recorder_.AddTally(*definition.descriptor.method(method)),
         .live_rpcs = live_rpcs_,
         .not_serving = not_serving_.get_token(),
         .create = definition.methods.at(definition.descriptor.method(method)->name())});
    for (int i = 0; i < kListenersPerRoute; ++i) Rpc::Listen(routes_.back());
  }
}

}  // namespace kernelwire
