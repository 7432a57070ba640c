#include "server/device/replay_cache.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "absl/log/log.h"

namespace kernelwire {

bool operator==(const ReplayKey& a, const ReplayKey& b) {
  const auto is_same = [](const auto& x, const auto& y) {
    return !x.owner_before(y) && !y.owner_before(x);
  };
  return a.words_ == b.words_ && std::ranges::equal(a.objects_, b.objects_, is_same);
}

ReplayCache::Mode ReplayCache::ModeOf(const ReplayKey& key) const {
  const Entry* entry = entries_.Peek(key);
  if (entry == nullptr) {
    return seen_once_.contains(absl::HashOf(key)) ? Mode::kCapture : Mode::kEager;
  }
  if (entry->generation != generation_()) return Mode::kCapture;
  return entry->graph ? Mode::kReplay : Mode::kEager;
}

absl::Status ReplayCache::Run(const ReplayKey& key, int64_t launches,
                              absl::FunctionRef<Stream::Work()> make_work) {
  const int64_t weight = 1 + launches / kLaunchesPerEntry;
  const CapturedGraph* graph = nullptr;
  if (ModeOf(key) == Mode::kCapture) {
    graph = Capture(key, weight, make_work());
  } else if (Entry* entry = entries_.Find(key)) {
    entry->last_use = clock_();
    graph = entry->graph.get();
    if (graph != nullptr) hits_.fetch_add(1, std::memory_order_relaxed);
  } else {
    NoteFirstUse(key, weight);
  }
  return graph != nullptr ? graph->Replay() : make_work()();
}

void ReplayCache::AddTo(Stats& stats) const {
  const int64_t evictions = evictions_;  // First, so that it counts none that `captures` lacks.
  const int64_t captures = captures_;
  stats.graphs += captures - evictions;
  stats.captures += captures;
  stats.hits += hits_;
  stats.evictions += evictions;
}

void ReplayCache::NoteFirstUse(const ReplayKey& key, int64_t weight) {
  if (weight > capacity_) return;
  if (seen_once_weight_ + weight > capacity_) {
    seen_once_.clear();
    seen_once_weight_ = 0;
  }
  seen_once_.insert(absl::HashOf(key));
  seen_once_weight_ += weight;
}

const CapturedGraph* ReplayCache::Capture(const ReplayKey& key, int64_t weight, Stream::Work work) {
  if (entries_.Peek(key) != nullptr) CountEviction(entries_.Pop(key));  // An older generation's.
  if (seen_once_.erase(absl::HashOf(key)) > 0) seen_once_weight_ -= weight;
  if (!entries_.empty() && clock_() - entries_.oldest().last_use >= kMaxIdle) {
    CountEviction(entries_.PopOldest());
  }
  while (!entries_.empty() && entries_.weight() + weight > capacity_) {
    CountEviction(entries_.PopOldest());
  }

  Entry& entry = entries_.Insert(key, {nullptr, generation_(), clock_()}, weight);
  absl::StatusOr<std::unique_ptr<CapturedGraph>> graph = stream_.Capture(std::move(work));
  if (!graph.ok()) {
    LOG_EVERY_N_SEC(WARNING, 10) << "a plan runs without replay: " << graph.status().message();
    return nullptr;
  }
  ++captures_;
  entry.graph = *std::move(graph);
  return entry.graph.get();
}

void ReplayCache::CountEviction(const Entry& entry) {
  if (entry.graph) ++evictions_;
}

}  // namespace kernelwire
