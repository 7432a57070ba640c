#include "client/cpp/internal/fork.h"

#include <pthread.h>

namespace kernelwire::client {

absl::Status CheckNotForked() {
  static bool is_child = false;  // Set only while the child has its one thread.
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { is_child = true; });
  if (!is_child) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked after its parent had connected, and gRPC does not survive that: "
      "fork before the first Client::Connect, or exec a new program");
}

}  // namespace kernelwire::client
