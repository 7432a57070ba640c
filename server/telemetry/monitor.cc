#include "server/telemetry/monitor.h"

#include "absl/status/status_macros.h"

namespace kernelwire {

absl::StatusOr<Address> Monitor::Listen(const Address& address) {
  ABSL_ASSIGN_OR_RETURN(
      http_, HttpServer::Start(address, [this](std::string_view path) { return Answer(path); }));
  return http_->address();
}

void Monitor::Watch(const Server* server) {
  const absl::MutexLock lock(mutex_);
  server_ = server;
}

HttpServer::Response Monitor::Answer(std::string_view path) {
  if (path == "/livez") return {"200 OK", "ok\n"};
  if (path != "/readyz" && path != "/metrics") {
    return {"404 Not Found", "try /metrics, /readyz or /livez\n"};
  }
  const absl::MutexLock lock(mutex_);
  if (server_ != nullptr && path == "/metrics") return {"200 OK", server_->Metrics()};
  if (server_ != nullptr && server_->serving()) return {"200 OK", "ok\n"};
  return {"503 Service Unavailable", "not serving\n"};
}

}  // namespace kernelwire
