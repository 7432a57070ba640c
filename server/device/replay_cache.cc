#include "server/device/replay_cache.h"

#include <algorithm>
#include <iterator>

#include "absl/hash/hash.h"
#include "absl/log/log.h"

namespace kernelwire {

bool operator==(const ReplayKey& a, const ReplayKey& b) {
  const auto is_same = [](const auto& x, const auto& y) {
    return !x.owner_before(y) && !y.owner_before(x);
  };
  return a.words_ == b.words_ && std::ranges::equal(a.objects_, b.objects_, is_same);
}

ReplayCache::Way ReplayCache::WayOf(const ReplayKey& key) const {
  const auto found = index_.find(key);
  if (found == index_.end()) {
    return sightings_.contains(absl::HashOf(key)) ? Way::kRecord : Way::kIssue;
  }
  if (found->second->generation != generation_()) return Way::kRecord;
  return found->second->recording ? Way::kReplay : Way::kIssue;
}

absl::Status ReplayCache::Run(const ReplayKey& key, int64_t launches,
                              absl::FunctionRef<Stream::Work()> make_work) {
  const int64_t weight = 1 + launches / kLaunchesPerEntry;
  const Recording* recording = nullptr;
  if (WayOf(key) == Way::kRecord) {
    recording = Record(key, weight, make_work());
  } else if (const auto found = index_.find(key); found != index_.end()) {
    entries_.splice(entries_.begin(), entries_, found->second);
    found->second->last_use = clock_();
    recording = found->second->recording.get();
    if (recording != nullptr) hits_.fetch_add(1, std::memory_order_relaxed);
  } else {
    NoteSighting(key, weight);
  }
  return recording != nullptr ? recording->Replay() : make_work()();
}

void ReplayCache::AddTo(Stats& stats) const {
  const int64_t evictions = evictions_;  // First, so that it counts none that `captures` lacks.
  const int64_t captures = captures_;
  stats.graphs += captures - evictions;
  stats.captures += captures;
  stats.hits += hits_;
  stats.evictions += evictions;
}

void ReplayCache::NoteSighting(const ReplayKey& key, int64_t weight) {
  if (weight > capacity_) return;
  if (sighted_weight_ + weight > capacity_) {
    sightings_.clear();
    sighted_weight_ = 0;
  }
  sightings_.insert(absl::HashOf(key));
  sighted_weight_ += weight;
}

const Recording* ReplayCache::Record(const ReplayKey& key, int64_t weight, Stream::Work work) {
  if (const auto stale = index_.find(key); stale != index_.end()) Evict(stale->second);
  if (sightings_.erase(absl::HashOf(key)) > 0) sighted_weight_ -= weight;
  if (!entries_.empty() && clock_() - entries_.back().last_use >= kMaxIdle) {
    Evict(std::prev(entries_.end()));
  }
  while (!entries_.empty() && weight_ + weight > capacity_) Evict(std::prev(entries_.end()));

  Entry& entry = entries_.emplace_front(Entry{key, nullptr, weight, generation_(), clock_()});
  index_.emplace(key, entries_.begin());
  weight_ += weight;

  absl::StatusOr<std::unique_ptr<Recording>> recording = stream_.Record(std::move(work));
  if (!recording.ok()) {
    LOG_EVERY_N_SEC(WARNING, 10) << "a plan runs without replay: " << recording.status().message();
    return nullptr;
  }
  ++captures_;
  entry.recording = *std::move(recording);
  return entry.recording.get();
}

void ReplayCache::Evict(Entries::iterator entry) {
  if (entry->recording) ++evictions_;
  weight_ -= entry->weight;
  index_.erase(entry->key);
  entries_.erase(entry);
}

}  // namespace kernelwire
