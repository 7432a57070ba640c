#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace kernelwire {

// Serves /metrics, /readyz and /livez over plain HTTP, for scrapers and probes that have no
// credentials. It starts before the gRPC server, so that a slow start is not taken for a hang.
class Monitor {
 public:
  // How to ask the gRPC server about itself. The monitor's threads call one of these at a time.
  struct Callbacks {
    std::function<bool()> is_ready;
    std::function<std::string()> metrics;
  };

  Monitor();
  ~Monitor();

  // Returns the port, which the system picks if `port` is 0, or nothing if it cannot be bound.
  // An IPv6 host is in brackets.
  std::optional<int> Listen(const std::string& host, int port);

  // Without callbacks, /readyz and /metrics answer 503. Waits for a running callback to return.
  void SetCallbacks(std::optional<Callbacks> callbacks);

 private:
  class HttpServer;
  struct Response {
    int status;
    std::string body;
  };

  Response Answer(const std::string& method, const std::string& path);

  absl::Mutex mutex_;
  std::optional<Callbacks> callbacks_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<HttpServer> http_;
};

}  // namespace kernelwire
