#include "server/telemetry/http_server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <list>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

namespace kernelwire {
namespace {

// One more closes the oldest, so idle clients need no timer.
constexpr size_t kMaxConnections = 64;
constexpr size_t kMaxRequestBytes = 16 << 10;
constexpr absl::Duration kOutOfFilesPause = absl::Milliseconds(50);
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

bool ShouldRetry() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              Handler handler) {
  const std::string complaint = absl::StrCat("cannot listen on ", address.ToString());
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.host, "["), "]"));
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found)) {
    return absl::UnavailableError(absl::StrCat(complaint, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> place(found, freeaddrinfo);

  Socket listener(socket(place->ai_family, SOCK_STREAM | kSocketFlags, 0));
  const int fd = listener.fd();
  const int on = 1;
  sockaddr_in6 bound{};  // IPv4 keeps its port in the same place.
  socklen_t size = sizeof bound;
  if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(fd, place->ai_addr, place->ai_addrlen) != 0 || listen(fd, SOMAXCONN) != 0 ||
      getsockname(fd, reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return absl::ErrnoToStatus(errno, complaint);
  }
  return absl::WrapUnique(new HttpServer(
      std::move(listener), {address.host, ntohs(bound.sin6_port)}, std::move(handler)));
}

HttpServer::HttpServer(Socket listener, Address address, Handler handler)
    : listener_(std::move(listener)),
      address_(std::move(address)),
      handler_(std::move(handler)),
      thread_([this](const std::stop_token& stop) { Serve(stop); }) {}

void HttpServer::Serve(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { shutdown(listener_.fd(), SHUT_RDWR); });
  std::list<Connection> connections;
  while (!stop.stop_requested()) {
    std::vector<pollfd> waits;
    for (const Connection& connection : connections) {
      const auto events = static_cast<int16_t>(connection.unsent.empty() ? POLLIN : POLLOUT);
      waits.push_back({.fd = connection.socket.fd(), .events = events});
    }
    waits.push_back({.fd = listener_.fd(), .events = POLLIN});
    if (poll(waits.data(), waits.size(), /*timeout=*/-1) < 0) continue;

    auto wait = waits.begin();
    for (auto each = connections.begin(); each != connections.end(); ++wait) {
      const bool needed =
          wait->revents == 0 || (each->unsent.empty() ? Receive(*each) : Send(*each));
      each = needed ? std::next(each) : connections.erase(each);
    }
    if (wait->revents == 0) continue;
    if (const int fd = accept4(listener_.fd(), nullptr, nullptr, kSocketFlags); fd >= 0) {
      if (connections.size() == kMaxConnections) connections.pop_front();
      connections.push_back({.socket = Socket(fd)});
    } else if (errno == EMFILE || errno == ENFILE) {
      absl::SleepFor(kOutOfFilesPause);
    }
  }
}

bool HttpServer::Receive(Connection& connection) {
  std::array<char, 4096> buffer;
  const ssize_t size = recv(connection.socket.fd(), buffer.data(), buffer.size(), 0);
  if (size <= 0) return size < 0 && ShouldRetry();
  std::string& request = connection.request;
  request.append(buffer.data(), size);
  if (!absl::StrContains(request, "\r\n\r\n") && !absl::StrContains(request, "\n\n")) {
    return request.size() <= kMaxRequestBytes;
  }
  connection.unsent = Answer(request);
  return Send(connection);
}

bool HttpServer::Send(Connection& connection) {
  std::string& unsent = connection.unsent;
  const ssize_t size = send(connection.socket.fd(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (size < 0) return ShouldRetry();
  return !unsent.erase(0, size).empty();
}

std::string HttpServer::Answer(std::string_view request) {
  const std::pair<std::string_view, std::string_view> words = absl::StrSplit(request, ' ');
  const auto [verb, target] = words;
  const Response response = verb == "GET" || verb == "HEAD"
                                ? handler_(target.substr(0, target.find_first_of("?\r\n")))
                                : Response{"501 Not Implemented", "only GET and HEAD\n"};
  // The version is that of Prometheus's text format, and other readers ignore it.
  return absl::StrCat("HTTP/1.1 ", response.status,
                      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8",
                      "\r\nContent-Length: ", response.body.size(), "\r\nConnection: close\r\n\r\n",
                      verb == "HEAD" ? "" : response.body);
}

}  // namespace kernelwire
