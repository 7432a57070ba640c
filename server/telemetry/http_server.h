#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "server/rpc/transport/address.h"

namespace kernelwire {

// Answers GET and HEAD with plain text, one request to a connection. Its one thread sleeps until
// there is something to do, and a slow client holds up no other. (The server in prometheus-cpp can
// serve nothing but metrics, and probes need more.)
class HttpServer {
 public:
  struct Response {
    std::string_view status;  // "200 OK".
    std::string body;
  };
  using Handler = std::function<Response(std::string_view path)>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Handler handler);

  const Address& address() const { return address_; }

 private:
  class Socket {
   public:
    explicit Socket(int fd) : fd_(fd) {}
    Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
    ~Socket() {
      if (fd_ >= 0) close(fd_);
    }
    int fd() const { return fd_; }

   private:
    int fd_;
  };

  struct Connection {
    Socket socket;
    std::string request;  // What has come so far.
    std::string unsent;   // Empty until the request is whole.
  };

  HttpServer(Socket listener, Address address, Handler handler);

  void Serve(const std::stop_token& stop);
  // These return whether the connection is still needed.
  bool Receive(Connection& connection);
  static bool Send(Connection& connection);
  std::string Answer(std::string_view request);

  const Socket listener_;
  const Address address_;
  const Handler handler_;
  std::jthread thread_;
};

}  // namespace kernelwire
