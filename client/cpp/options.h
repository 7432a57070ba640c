#pragma once

#include "absl/time/time.h"

namespace kernelwire::client {

struct ClientOptions {
  // How long Connect waits for an answer, and how long a destructor waits for the server.
  absl::Duration connect_timeout = absl::Seconds(5);
  // Bounds each call, transfer and wait on a stream.
  absl::Duration call_timeout = absl::InfiniteDuration();
  // How long the server keeps this client's tensors if it stops hearing from the client. Zero takes
  // the server's default.
  absl::Duration lease_ttl = absl::ZeroDuration();
  // Spends a core to shorten round trips: a stream spins while it waits for a reply, and the
  // waiting thread reads the socket itself. The latter holds for all of gRPC in this process, and
  // is done by setting GRPC_EXPERIMENTS unless that is set already. So connect before anything else
  // uses gRPC, and before other threads may read the environment.
  bool low_latency = false;
};

}  // namespace kernelwire::client
