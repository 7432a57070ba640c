#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/lru_cache.h"
#include "server/device/device.h"

namespace kernelwire {

// Everything that decides what a Work issues, including every address that it touches. So a call
// with an equal key owns the very memory that the captured graph uses, and may replay it.
class ReplayKey {
 public:
  void Add(int64_t number) { words_.push_back(static_cast<uintptr_t>(number)); }
  void AddAddress(const void* address) { words_.push_back(reinterpret_cast<uintptr_t>(address)); }
  // An immutable object, or null. It is not kept alive, and a later object at the same address
  // compares unequal.
  void AddObject(const std::shared_ptr<const void>& object) {
    AddAddress(object.get());
    objects_.emplace_back(object);
  }

  friend bool operator==(const ReplayKey& a, const ReplayKey& b);
  template <typename H>
  friend H AbslHashValue(H state, const ReplayKey& key) {
    return H::combine(std::move(state), key.words_);
  }

 private:
  absl::InlinedVector<uintptr_t, 24> words_;
  absl::InlinedVector<std::weak_ptr<const void>, 2> objects_;
};

// One stream's most recently used CUDA graphs. Work is captured the second time its key is seen.
// Only the holder of the stream may use it, except for AddTo.
class ReplayCache {
 public:
  struct Stats {
    int64_t graphs = 0;
    int64_t captures = 0;
    int64_t hits = 0;
    int64_t evictions = 0;
  };
  using Time = std::chrono::steady_clock::time_point;
  using Clock = std::function<Time()>;
  enum class Mode : uint8_t { kEager, kCapture, kReplay };
  // A count that changes whenever device memory is freed, so that an address may be reused. The
  // driver may tie a captured copy to its allocation, so graphs of an older generation are invalid.
  using Generation = absl::AnyInvocable<int64_t() const>;

  // A graph takes one of `capacity` entries, and one more for every this many launches.
  static constexpr int64_t kLaunchesPerEntry = 64;
  // A new graph replaces one that has not been used for this long, even while there is room.
  // Otherwise those of tensors that are long gone would fill the cache, and the host's memory.
  static constexpr std::chrono::seconds kMaxIdle{20};

  ReplayCache(Stream& stream, int64_t capacity, Clock clock, Generation generation)
      : stream_(stream),
        capacity_(capacity),
        clock_(std::move(clock)),
        generation_(std::move(generation)) {}

  // What Run would do.
  Mode ModeOf(const ReplayKey& key) const;
  // Call it from the stream's Work. A replay does not call `make_work`. Work whose capture failed
  // runs eagerly.
  absl::Status Run(const ReplayKey& key, int64_t launches,
                   absl::FunctionRef<Stream::Work()> make_work);

  // Thread-safe.
  void AddTo(Stats& stats) const;

 private:
  struct Entry {
    std::unique_ptr<CapturedGraph> graph;  // Null if the capture failed.
    int64_t generation = 0;
    Time last_use;
  };

  void NoteFirstUse(const ReplayKey& key, int64_t weight);
  const CapturedGraph* Capture(const ReplayKey& key, int64_t weight, Stream::Work work);
  void CountEviction(const Entry& entry);

  Stream& stream_;
  const int64_t capacity_;
  const Clock clock_;
  const Generation generation_;

  LruCache<ReplayKey, Entry> entries_;

  // The hashes of keys seen only once. They are forgotten when they would not all fit the cache, so
  // a cycle of calls that is too long for it captures nothing.
  absl::flat_hash_set<size_t> seen_once_;
  int64_t seen_once_weight_ = 0;

  std::atomic<int64_t> captures_ = 0;
  std::atomic<int64_t> hits_ = 0;
  std::atomic<int64_t> evictions_ = 0;
};

}  // namespace kernelwire
