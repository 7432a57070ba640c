#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/device/device.h"

namespace kernelwire {

class MemoryPool;

// Owns a block of a pool's memory, or nothing. Destroy it only when the device is done with it.
class Buffer {
 public:
  Buffer() = default;

  explicit operator bool() const { return data_ != nullptr; }
  std::byte* data() const { return data_.get(); }
  int64_t size() const { return data_ ? size_ : 0; }
  // Whether the host can read and write it directly. It must not be empty.
  bool is_on_host() const;

 private:
  friend class MemoryPool;

  struct GiveBack {
    void operator()(std::byte* data) const;
    MemoryPool* pool;
  };

  Buffer(MemoryPool& pool, std::byte* data, int64_t size) : data_(data, {&pool}), size_(size) {}

  std::unique_ptr<std::byte, GiveBack> data_;
  int64_t size_ = 0;
};

// Cuts best-fitting blocks out of segments that it gets from the device, and keeps for the next
// buffer. Thread-safe. It must outlive its buffers.
//
// A segment can go back only when all of it is free, so buffers that live long are kept apart.
// Scratch shares large segments. A resident buffer gets a slab: the fewest pages that buffers of
// its size fill well, which for a large one is a segment of its own.
class MemoryPool {
 public:
  enum class Use : uint8_t { kScratch, kResident };
  struct Options {
    MemoryKind kind = MemoryKind::kDevice;
    int64_t max_bytes = 0;
    // Of resident buffers. The gaps in their slabs may take half of the rest, and no more.
    int64_t max_resident_bytes = INT64_MAX;
    // Pools nothing: each buffer is a segment of just its size, and goes straight back to the
    // device. That is slow, but lets a memory checker see where buffers end.
    bool is_exact = false;
  };
  struct Stats {
    int64_t reserved_bytes = 0;
    int64_t used_bytes = 0;
    int64_t system_allocations = 0;
  };

  MemoryPool(Device& device, const Options& options);
  ~MemoryPool() { FreeUnusedSegments(); }

  // Each gives at least `bytes` that may hold anything, or an empty buffer if there is no room.
  Buffer Allocate(Use use, int64_t bytes);
  // From the segments that the pool already holds, so it never waits for the device.
  Buffer AllocateFromReserve(Use use, int64_t bytes);
  // The last resort: from a gap in any slab, which the buffer may keep from going back.
  Buffer AllocateFromGaps(Use use, int64_t bytes);

  // Of a buffer that Allocate has just refused: whether it could succeed once no scratch is in use.
  bool WouldFitWithoutScratch(Use use, int64_t bytes) const;

  int64_t max_bytes() const { return max_bytes_; }
  int64_t max_resident_bytes() const { return max_resident_bytes_; }
  // What resident buffers may still take, if scratch makes way.
  int64_t free_resident_bytes() const;
  bool is_exact() const { return is_exact_; }
  Stats stats() const;
  // Changes before a segment goes back to the device, which may then reuse its addresses.
  int64_t generation() const { return generation_; }

 private:
  friend class Buffer;

  // The bin of a slab is its size.
  static constexpr int64_t kScratchBin = 0;

  struct Block {
    std::span<std::byte> segment;
    int64_t bin = kScratchBin;
    int64_t size = 0;
    bool is_free = false;
    Use use = Use::kScratch;  // Unless it is free.
  };
  using Blocks = std::map<std::byte*, Block>;
  struct FreeBlock {
    int64_t bin = kScratchBin;
    int64_t size = 0;
    std::byte* data = nullptr;

    friend auto operator<=>(const FreeBlock&, const FreeBlock&) = default;
  };
  // What belongs to one Use.
  struct Account {
    int64_t used_bytes = 0;
    int64_t reserved_bytes = 0;
    std::set<std::byte*> unused_segments;
    int64_t unused_bytes = 0;
  };

  int64_t BlockBytes(int64_t bytes) const;
  int64_t SegmentBytes(Use use, int64_t block_bytes) const;
  // Whether a block is within the limit on the buffers of its use.
  bool MayUse(Use use, int64_t block_bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether a segment is within the limit on the segments of its use.
  bool MayReserve(Use use, int64_t segment_bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Buffer AllocateFromBins(Use use, int64_t block_bytes, int64_t first_bin, int64_t last_bin);
  Buffer AllocateFromNewSegment(Use use, int64_t block_bytes, int64_t segment_bytes);
  // Frees all unused segments of one use, if they come to more than `allowance_bytes`.
  void FreeUnusedSegments(Use use, int64_t allowance_bytes);
  void FreeUnusedSegments();
  // Takes `bytes` from the front of a block that is not listed as free.
  Buffer Cut(Blocks::iterator block, Use use, int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Free(std::byte* data);
  // Merges the block with its free neighbours.
  void MarkFree(std::byte* data);
  void ListAsFree(Blocks::iterator block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unlist(Blocks::iterator block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Account& AccountOf(Use use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return accounts_[static_cast<size_t>(use)];
  }
  const Account& AccountOf(Use use) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return accounts_[static_cast<size_t>(use)];
  }
  Account& AccountOfBin(int64_t bin) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return AccountOf(bin == kScratchBin ? Use::kScratch : Use::kResident);
  }
  int64_t unreserved_bytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return max_bytes_ - accounts_[0].reserved_bytes - accounts_[1].reserved_bytes;
  }

  Device& device_;
  const MemoryKind kind_;
  const int64_t max_bytes_;
  const int64_t max_resident_bytes_;
  const bool is_exact_;
  std::atomic<int64_t> generation_ = 0;

  mutable absl::Mutex mutex_;  // Never held while the device allocates or frees.
  Blocks blocks_ ABSL_GUARDED_BY(mutex_);
  std::set<FreeBlock> free_blocks_ ABSL_GUARDED_BY(mutex_);
  std::array<Account, 2> accounts_ ABSL_GUARDED_BY(mutex_);
  int64_t system_allocations_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelwire
