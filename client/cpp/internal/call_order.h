#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/internal/accesses.h"

// The server admits separate RPCs in any order. So before a call leaves, it waits for the earlier
// work on its tensors whose caller has moved on: this thread's calls on streams, and writes that
// were given up. A tensor can be used through several clients, so the records are process-wide.
namespace kernelwire::client {

// Work that has left for the server, and that nobody is waiting for.
class InFlight {
 public:
  virtual ~InFlight() = default;

  // Waits for as much of the work as `next` must follow. After an error, `next` must not be sent.
  virtual absl::Status AwaitBefore(const Accesses& next, absl::Time deadline) = 0;
};

// Makes this thread's later calls wait for a stream, for as long as that exists.
void TrackStream(const std::shared_ptr<InFlight>& stream);

// Makes every thread's later calls on a tensor wait for a write, and keeps the write alive.
void TrackAbandonedWrite(const std::string& tensor_id, std::shared_ptr<InFlight> write);
// For a write that has ended well. Null forgets all those of the tensor.
void ForgetAbandonedWrite(const std::string& tensor_id, const InFlight* write = nullptr);

// `via` is the stream that the call goes on, which keeps its own order.
absl::Status AwaitEarlierWork(const Accesses& next, absl::Duration timeout,
                              const InFlight* via = nullptr);
// The streams alone, for a release, which no write can harm.
absl::Status AwaitEarlierCalls(const Accesses& next, absl::Duration timeout,
                               const InFlight* via = nullptr);

}  // namespace kernelwire::client
