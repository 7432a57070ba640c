#pragma once

#include <utility>

#include "client/cpp/internal/endpoint.h"
#include "client/cpp/internal/lease.h"
#include "client/cpp/internal/transport.h"
#include "client/cpp/options.h"

namespace kernelwire::client {

// What a Client and everything made from it share. Like its parts, it is private to the library:
// no public header includes gRPC's.
class Connection {
 public:
  Connection(Endpoint endpoint, ClientOptions options)
      : transport_(std::move(endpoint), std::move(options)) {}

  Transport& transport() { return transport_; }
  Lease& lease() { return lease_; }

 private:
  Transport transport_;
  Lease lease_{transport_};
};

}  // namespace kernelwire::client
