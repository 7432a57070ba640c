#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/device/device.h"
#include "server/device/memory_pool.h"
#include "server/device/replay_cache.h"

namespace kernelwire {

// What one call runs on. Its buffers may hold an earlier call's bytes.
struct Slot {
  std::unique_ptr<Lane> lane;
  Buffer scratch;                        // In the device's memory.
  Buffer staging;                        // Pinned.
  std::vector<Buffer> separate;          // In the device's memory, for this call only.
  std::unique_ptr<ReplayCache> replays;  // Null if nothing is recorded.
};

// A fixed number of slots, and the memory that they and resident tensors come from. Thread-safe.
class StreamPool {
 public:
  struct Options {
    int slots = 8;
    int64_t max_memory_bytes = int64_t{1} << 30;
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
  // Only once its lane has finished.
  void Release(Slot& slot);

  // Grows the buffers of an acquired slot, which may wait for the device.
  absl::Status Grow(Slot& slot, const Needs& needs);
  // Whether that could be done without waiting.
  bool GrowFromReserve(Slot& slot, const Needs& needs);
  // Device memory that outlasts a call. May wait for the device.
  absl::StatusOr<Buffer> Allocate(int64_t bytes) { return Allocate(memory_, bytes); }

  void Poll();

  Stats stats() const;
  const MemoryPool& memory() const { return memory_; }
  const MemoryPool& staging() const { return staging_; }

 private:
  StreamPool(Device& device, const Options& options);

  absl::StatusOr<Buffer> Allocate(MemoryPool& pool, int64_t bytes);

  MemoryPool memory_;
  MemoryPool staging_;

  mutable absl::Mutex mutex_;
  std::vector<Slot*> idle_ ABSL_GUARDED_BY(mutex_);
  int peak_busy_slots_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Slot> slots_;
};

}  // namespace kernelwire
