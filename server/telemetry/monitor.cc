#include "server/telemetry/monitor.h"

#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <list>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/strings/strip.h"
#include "httplib.h"

namespace kernelwire {
namespace {

constexpr size_t kMaxConnections = 64;
constexpr time_t kTimeoutSeconds = 60;
constexpr std::chrono::milliseconds kAcceptRetryPause(50);
// The version is that of Prometheus's text format, and other readers ignore it.
constexpr const char* kContentType = "text/plain; version=0.0.4; charset=utf-8";

}  // namespace

// cpp-httplib binds, parses and answers, one request to a connection. We accept the connections
// ourselves: in its own loop, idle clients can hold every thread, wake each 100 times a second and
// delay shutdown. Here a connection over the limit closes the oldest, so a probe finds a thread.
class Monitor::HttpServer : public httplib::Server {
 public:
  explicit HttpServer(Monitor& monitor) {
    // The default is SO_REUSEPORT, with which two servers could share a port unawares.
    set_socket_options([](int fd) { httplib::set_socket_opt(fd, SOL_SOCKET, SO_REUSEADDR, 1); });
    set_payload_max_length(0);
    set_pre_routing_handler([&monitor](const httplib::Request& request, httplib::Response& out) {
      Response response = monitor.Answer(request.method, request.path);
      out.status = response.status;
      out.set_content(std::move(response.body), kContentType);
      return HandlerResponse::Handled;
    });
  }

  // Once the port is bound.
  void Start() {
    thread_ = std::jthread([this](const std::stop_token& stop) {
      Accept(stop);
      close(svr_sock_);
    });
  }

 private:
  void Accept(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { shutdown(svr_sock_, SHUT_RDWR); });
    httplib::ThreadPool threads(kMaxConnections + 1);
    while (!stop.stop_requested()) {
      if (const int fd = accept4(svr_sock_, nullptr, nullptr, SOCK_CLOEXEC); fd >= 0) {
        threads.enqueue([this, fd, &stop] {
          Serve(fd, stop);
          close(fd);
        });
      } else if (!stop.stop_requested()) {
        std::this_thread::sleep_for(kAcceptRetryPause);  // Most likely out of file descriptors.
      }
    }
    threads.shutdown();
  }

  void Serve(int fd, const std::stop_token& stop) {
    const std::stop_callback wake(stop, [fd] { shutdown(fd, SHUT_RDWR); });
    {
      const absl::MutexLock lock(mutex_);
      connections_.push_back(fd);
      if (connections_.size() > kMaxConnections) {
        shutdown(connections_.front(), SHUT_RDWR);
        connections_.pop_front();
      }
    }
    httplib::detail::SocketStream stream(fd, kTimeoutSeconds, 0, kTimeoutSeconds, 0);
    bool is_closed = false;
    process_request(stream, /*remote_addr=*/"", 0, /*local_addr=*/"", 0, /*close_connection=*/true,
                    is_closed, [](httplib::Request& request) { request.ranges.clear(); });
    const absl::MutexLock lock(mutex_);
    connections_.remove(fd);
  }

  absl::Mutex mutex_;
  std::list<int> connections_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::jthread thread_;
};

Monitor::Monitor() = default;
Monitor::~Monitor() = default;

std::optional<int> Monitor::Listen(const std::string& host, int port) {
  http_ = std::make_unique<HttpServer>(*this);
  const std::string name(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  if (port == 0) {
    port = http_->bind_to_any_port(name);
    if (port < 0) return std::nullopt;
  } else if (!http_->bind_to_port(name, port)) {
    return std::nullopt;
  }
  http_->Start();
  return port;
}

void Monitor::SetCallbacks(std::optional<Callbacks> callbacks) {
  const absl::MutexLock lock(mutex_);
  callbacks_ = std::move(callbacks);
}

Monitor::Response Monitor::Answer(const std::string& method, const std::string& path) {
  if (method != "GET" && method != "HEAD") {
    return {httplib::NotImplemented_501, "only GET and HEAD\n"};
  }
  if (path == "/livez") return {httplib::OK_200, "ok\n"};
  if (path != "/readyz" && path != "/metrics") {
    return {httplib::NotFound_404, "try /metrics, /readyz or /livez\n"};
  }
  const absl::MutexLock lock(mutex_);
  if (callbacks_ && path == "/metrics") return {httplib::OK_200, callbacks_->metrics()};
  if (callbacks_ && callbacks_->is_ready()) return {httplib::OK_200, "ok\n"};
  return {httplib::ServiceUnavailable_503, "not serving\n"};
}

}  // namespace kernelwire
