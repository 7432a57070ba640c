#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/device/device.h"

namespace kernelwire {

// All that decides what some work issues, and so every address that it touches. Work may replay the
// recording of an equal key because it owns those very addresses itself.
class ReplayKey {
 public:
  void Add(int64_t number) { words_.push_back(static_cast<uintptr_t>(number)); }
  void AddAddress(const void* address) { words_.push_back(reinterpret_cast<uintptr_t>(address)); }
  // An immutable object, or null. It is not kept alive, and no later one passes for it.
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

// One stream's most recently used recordings. Work is recorded when its key comes a second time.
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
  enum class Way : uint8_t { kIssue, kRecord, kReplay };
  // Changes whenever an address may come to mean another of the device's allocations. A driver may
  // tie a recorded copy to the allocation, so older recordings are void.
  using Generation = absl::AnyInvocable<int64_t() const>;

  // A recording takes one of `capacity` entries, and another for each so many launches.
  static constexpr int64_t kLaunchesPerEntry = 64;
  // A new recording replaces one that has not been used for this long, even while there is room.
  // Otherwise those of tensors that are long gone would fill the cache, and the host's memory.
  static constexpr std::chrono::seconds kMaxIdle{20};

  ReplayCache(Stream& stream, int64_t capacity, Clock clock, Generation generation)
      : stream_(stream),
        capacity_(capacity),
        clock_(std::move(clock)),
        generation_(std::move(generation)) {}

  // What Run would do.
  Way WayOf(const ReplayKey& key) const;
  // As the stream's Work. `make_work` is not called for a replay. Work that could not be recorded
  // is issued as it is.
  absl::Status Run(const ReplayKey& key, int64_t launches,
                   absl::FunctionRef<Stream::Work()> make_work);

  // Thread-safe.
  void AddTo(Stats& stats) const;

 private:
  struct Entry {
    ReplayKey key;
    std::unique_ptr<Recording> recording;  // Null if that failed.
    int64_t weight = 0;
    int64_t generation = 0;
    Time last_use;
  };
  using Entries = std::list<Entry>;

  void NoteSighting(const ReplayKey& key, int64_t weight);
  const Recording* Record(const ReplayKey& key, int64_t weight, Stream::Work work);
  void Evict(Entries::iterator entry);

  Stream& stream_;
  const int64_t capacity_;
  const Clock clock_;
  const Generation generation_;

  Entries entries_;  // Most recent first.
  absl::flat_hash_map<ReplayKey, Entries::iterator> index_;
  int64_t weight_ = 0;

  // The hashes of keys that came once. They are forgotten when they would not all fit the cache, so
  // a cycle of calls that is too long for it records nothing.
  absl::flat_hash_set<size_t> sightings_;
  int64_t sighted_weight_ = 0;

  std::atomic<int64_t> captures_ = 0;
  std::atomic<int64_t> hits_ = 0;
  std::atomic<int64_t> evictions_ = 0;
};

}  // namespace kernelwire
