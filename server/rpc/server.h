#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/grpcpp.h"
#include "server/engine/engine.h"
#include "server/rpc/auth/access.h"
#include "server/rpc/transport/address.h"
#include "server/rpc/transport/queue_threads.h"
#include "server/rpc/transport/rpc.h"
#include "server/telemetry/call_recorder.h"
#include "server/telemetry/log.h"

namespace kernelwire {

// Serves an engine over gRPC, with health checks and reflection. Its threads share one
// completion queue, so the load is even however it is spread over connections.
class Server {
 public:
  struct Options {
    Address address;
    Access::Options access;
    int threads = 1;
    // How long a thread with nothing left on the GPU looks for the next request before it sleeps.
    std::chrono::microseconds spin{0};
    std::string gateway_model;
  };

  // The engine and the log must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Engine& engine, Log& log,
                                                       const Options& options);
  // Gives open RPCs a moment to end, cancels the rest, and waits for the engine to let go of them.
  ~Server();

  const Address& address() const { return address_; }
  bool serving() const { return !not_serving_.stop_requested(); }
  void ReportNotServing() { not_serving_.request_stop(); }
  // In Prometheus's text format.
  std::string Metrics() const;

 private:
  Server(Engine& engine, Log& log, Access access, const Options& options);

  void Listen(RawService& service, const ServiceDefinition& definition,
              grpc::ServerCompletionQueue& queue);

  Engine& engine_;
  const Log& log_;
  const Access access_;
  Address address_;
  CallRecorder recorder_;
  std::atomic<int64_t> live_rpcs_ = 0;
  std::stop_source not_serving_;
  std::deque<RawService> services_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::deque<Route> routes_;
  std::optional<QueueThreads> threads_;
};

}  // namespace kernelwire
