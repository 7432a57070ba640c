#pragma once

#include <memory>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/rpc/server.h"
#include "server/rpc/transport/address.h"
#include "server/telemetry/http_server.h"

namespace kernelwire {

// Serves /metrics, /readyz and /livez over plain HTTP, for scrapers and probes that have no
// credentials. It starts before the server does, so that a slow start is not taken for a hang.
class Monitor {
 public:
  // Returns the address with its port.
  absl::StatusOr<Address> Listen(const Address& address);

  // Null while there is none. Returns once the last one is no longer in use.
  void Watch(const Server* server);

 private:
  HttpServer::Response Answer(std::string_view path);

  absl::Mutex mutex_;
  const Server* server_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace kernelwire
