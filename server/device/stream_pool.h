#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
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
  std::unique_ptr<ReplayCache> replays;  // Null if nothing is recorded.
  State state = State::kIdle;            // The pool's own, under its mutex.
};

// A fixed number of slots, and the memory that they and resident tensors come from. Thread-safe.
//
// Whoever lacks only the memory that running calls have borrowed waits for them to end. Meanwhile
// later calls queue behind it, so the wait is no longer than the longest of those.
class StreamPool {
 public:
  struct Options {
    int slots = 8;
    int64_t max_memory_bytes = int64_t{1} << 30;
    int64_t max_resident_bytes = INT64_MAX;  // The part of that which Allocate may hand out.
    int64_t max_staging_bytes = int64_t{8} << 30;
    bool exact_allocations = false;      // Of device memory; see MemoryPool.
    int64_t replay_cache_entries = 512;  // For each slot. 0 records nothing.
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

  static absl::StatusOr<std::unique_ptr<StreamPool>> Create(Device& device, const Options& options);

  // Null if all are busy. Prefers the slot that was released last, whose buffers are warm.
  Slot* TryAcquire();
  // Only once its stream has finished.
  void Release(Slot& slot);

  // Gives an acquired slot its buffers, if that can be done without waiting.
  bool GrowFromReserve(Slot& slot, const Needs& needs);
  // Otherwise this does, on the pool's own thread, where `grown` then runs. `needs` must last until
  // then.
  void Grow(Slot& slot, const Needs& needs, absl::AnyInvocable<void(absl::Status)> grown);
  // Device memory that outlasts a call, likewise.
  void Allocate(int64_t bytes, absl::AnyInvocable<void(absl::StatusOr<Buffer>)> allocated);
  // The same two on the caller's thread, which may have to wait.
  absl::Status Grow(Slot& slot, const Needs& needs);
  absl::StatusOr<Buffer> Allocate(int64_t bytes);

  void Poll();

  Stats stats() const;
  const MemoryPool& memory() const { return memory_; }
  const MemoryPool& staging() const { return staging_; }

 private:
  StreamPool(Device& device, const Options& options);

  using Use = MemoryPool::Use;
  // GrowFromReserve and Grow differ only in where they get a buffer.
  template <typename Allocator>
  bool GrowWith(Slot& slot, const Needs& needs, Allocator allocate);
  absl::StatusOr<Buffer> Allocate(MemoryPool& pool, Use use, int64_t bytes);
  // Takes what the slots hold, and waits for the running ones if that can help.
  Buffer Reclaim(MemoryPool& pool, Use use, int64_t bytes);
  absl::Status OutOfMemory(const MemoryPool& pool, Use use, int64_t bytes) const;
  void Enter(Slot& slot, Slot::State state);
  void SetState(Slot& slot, Slot::State state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool needs_staging_;
  MemoryPool memory_;
  MemoryPool staging_;
  std::atomic<int> reclaimers_ = 0;

  mutable absl::Mutex mutex_;
  std::vector<Slot*> idle_ ABSL_GUARDED_BY(mutex_);
  int running_slots_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t stops_ ABSL_GUARDED_BY(mutex_) = 0;  // How often a slot has ceased to run.
  int peak_busy_slots_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Slot> slots_;
  TaskQueue allocator_{1};
};

}  // namespace kernelwire
