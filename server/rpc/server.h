#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/grpcpp.h"
#include "server/engine/engine.h"
#include "server/rpc/rpc.h"

namespace kernelwire {

// Serves an engine over gRPC, with health checks and reflection. Each of its threads has a
// completion queue, and polls the engine between events.
class Server {
 public:
  struct Options {
    std::string host;
    int port = 0;  // 0 picks one.
    int threads = 1;
    // How long a thread with nothing left on the GPU looks for the next request before it sleeps.
    std::chrono::microseconds spin{0};
    int max_message_bytes = 0;
  };

  // The engine must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Engine& engine, const Options& options);
  // Gives open RPCs a moment to end, cancels the rest, and waits for the engine to let go of them.
  ~Server();

  int port() const { return port_; }
  void ReportNotServing() { not_serving_.request_stop(); }

 private:
  using Clock = std::chrono::steady_clock;

  Server(Engine& engine, std::chrono::microseconds spin) : engine_(engine), spin_(spin) {}

  void Listen(RawService& service, const ServiceDefinition& definition,
              grpc::ServerCompletionQueue& queue);
  void Serve(grpc::ServerCompletionQueue& queue);
  gpr_timespec NextDeadline(Clock::duration quiet) const;

  Engine& engine_;
  const std::chrono::microseconds spin_;
  int port_ = 0;
  std::atomic<int64_t> live_rpcs_ = 0;
  std::stop_source not_serving_;
  std::deque<RawService> services_;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues_;
  std::unique_ptr<grpc::Server> server_;
  std::deque<Route> routes_;
  std::vector<std::jthread> threads_;
};

}  // namespace kernelwire
