#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/device/device.h"
#include "server/device/memory_pool.h"
#include "server/device/replay_cache.h"
#include "server/device/task_queue.h"

namespace kernelwire {

// What one call runs on. Its buffers may hold an earlier call's bytes.
struct Slot {
  enum class State : uint8_t { kIdle, kRunning, kAwaitingMemory, kGrowing };

  std::unique_ptr<Stream> stream;
  Buffer scratch;  // In the device's memory.
  Buffer pinned;
  // Where the host puts a call's inputs and finds its outputs: `pinned`, or `scratch` itself if the
  // device's memory is the host's.
  std::span<std::byte> staging;
  std::vector<Buffer> separate;          // In the device's memory, for this call only.
  std::unique_ptr<ReplayCache> replays;  // Null if nothing is captured.

  // The pool's own, under its mutex.
  State state = State::kIdle;
  bool is_awaited = false;  // Whether it has been running since a request began to wait.
};

// A fixed number of slots, and the memory that they and resident tensors come from. Thread-safe.
//
// A request that lacks only the memory that running calls have borrowed waits for them to end, or
// until it is cancelled, and later requests queue behind it. Calls that need little new memory or
// none overtake it (backfilling), but only until the calls that it found running have ended. So it
// waits at most for those, and then for the ones that overtook it.
class StreamPool {
 public:
  struct Options {
    int slots = 8;
    int64_t max_memory_bytes = int64_t{1} << 30;
    int64_t max_resident_bytes = INT64_MAX;  // The part of that which Allocate may hand out.
    int64_t max_staging_bytes = int64_t{8} << 30;
    bool exact_allocations = false;      // Of device memory; see MemoryPool.
    int64_t replay_cache_entries = 512;  // For each slot. 0 captures nothing.
    ReplayCache::Clock clock = std::chrono::steady_clock::now;
  };
  struct Stats {
    int slots = 0;
    int busy_slots = 0;
    int peak_busy_slots = 0;
    ReplayCache::Stats replays;
  };
  struct Needs {
    int64_t scratch_bytes = 0;
    int64_t staging_bytes = 0;
    std::vector<int64_t> separate_bytes;
  };

  using Allocated = absl::AnyInvocable<void(absl::StatusOr<Buffer>)>;

  static absl::StatusOr<std::unique_ptr<StreamPool>> Create(Device& device, const Options& options);

  // Null if all are busy. Prefers the slot that was released last, whose buffers are warm.
  Slot* TryAcquire();
  // Only once its stream has finished.
  void Release(Slot& slot);

  // Gives an acquired slot its buffers, if that can be done without waiting.
  bool GrowFromReserve(Slot& slot, const Needs& needs);
  // Otherwise this does, on the pool's own thread, where `grown` then runs. `needs` must last until
  // then. A stop request on `cancelled` ends a wait with CANCELLED.
  void Grow(Slot& slot, const Needs& needs, std::stop_token cancelled,
            absl::AnyInvocable<void(absl::Status)> grown);
  // Device memory that outlasts a call, likewise.
  void Allocate(int64_t bytes, std::stop_token cancelled, Allocated allocated);
  // The same two, blocking.
  absl::Status Grow(Slot& slot, const Needs& needs);
  absl::StatusOr<Buffer> Allocate(int64_t bytes);

  void Poll();

  Stats stats() const;
  const MemoryPool& memory() const { return memory_; }
  const MemoryPool& staging() const { return staging_; }

 private:
  StreamPool(Device& device, const Options& options);

  using Use = MemoryPool::Use;
  // Who may overtake the oldest request. It is open while none waits.
  enum class Gate : uint8_t { kOpen, kSmallOnly, kClosed };
  // For a slot's buffers, or else for `resident_bytes`.
  struct Request {
    Slot* slot = nullptr;
    const Needs* needs = nullptr;
    int64_t resident_bytes = 0;
    std::stop_token cancelled;
    Allocated done;
    std::unique_ptr<std::stop_callback<std::function<void()>>> on_cancel;
  };

  // GrowFromReserve and Attempt differ only in where they get a buffer.
  template <typename Allocator>
  bool GrowWith(Slot& slot, const Needs& needs, Allocator allocate);
  // Whether a new buffer may be taken ahead of the oldest request.
  bool MayOvertake(const MemoryPool& pool, int64_t bytes) const;
  void Post(Request request);

  // These three run on the allocator's thread, and never wait for a call.
  //
  // Ends the requests that can end. One that has begun to wait tries again only on `retry_oldest`.
  void Serve(bool retry_oldest);
  // Nothing if it has to wait. A slot's request succeeds with an empty buffer.
  std::optional<absl::StatusOr<Buffer>> Attempt(const Request& request, bool is_oldest);
  // Takes back what the slots hold if need be. Empty if waiting for the running ones can help.
  absl::StatusOr<Buffer> AllocateOrReclaim(MemoryPool& pool, Use use, int64_t bytes);

  absl::Status OutOfMemory(const MemoryPool& pool, Use use, int64_t bytes) const;
  void Enter(Slot& slot, Slot::State state);
  void SetState(Slot& slot, Slot::State state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool needs_staging_;
  MemoryPool memory_;
  MemoryPool staging_;
  std::atomic<Gate> gate_ = Gate::kOpen;  // Changes under the mutex.

  mutable absl::Mutex mutex_;
  std::vector<Slot*> idle_ ABSL_GUARDED_BY(mutex_);
  int running_slots_ ABSL_GUARDED_BY(mutex_) = 0;
  int peak_busy_slots_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Slot> slots_;
  std::list<Request> requests_;  // Oldest first. Only the allocator's thread touches them.
  TaskQueue allocator_{1};
};

}  // namespace kernelwire
