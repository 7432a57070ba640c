#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernelwire/v1/generation.pb.h"
#include "server/rpc/transport/rpc.h"

namespace kernelwire {

// An RPC that streams one generation. The model never waits for its reader: tokens that arrive
// while a message is being written are merged into the next.
class TokenStreamRpc : public Rpc {
 public:
  using Rpc::Rpc;

 protected:
  // Writes nothing before End.
  void BufferOutput();
  void Queue(v1::GenerateResponse message);
  // Ends the RPC once the queue is written. After the first End, this and Queue do nothing.
  void End(absl::Status status);

  // These two run in order, and one at a time. The second ends an RPC whose End was OK.
  virtual absl::StatusOr<grpc::ByteBuffer> Encode(const v1::GenerateResponse& message) = 0;
  virtual void Succeed() = 0;

 private:
  struct Unsent {
    v1::GenerateResponse message;
    int64_t bytes = 0;
    Quota::Share held;
  };

  // Writes or finishes, unless a write is under way. That makes system calls, so it unlocks first.
  void Advance(absl::ReleasableMutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::deque<Unsent> unsent_ ABSL_GUARDED_BY(mutex_);
  bool buffers_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_writing_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
