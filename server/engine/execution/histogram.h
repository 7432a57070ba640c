#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace kernelwire {

// Counts durations in fixed buckets. Thread-safe, at two relaxed additions for each duration.
class Histogram {
 public:
  // The largest duration in each bucket. A last bucket takes the rest.
  static constexpr auto kBoundsUs = std::to_array<int64_t>(
      {10, 25, 50, 100, 250, 500, 1'000, 2'500, 5'000, 10'000, 25'000, 50'000, 100'000, 250'000,
       500'000, 1'000'000, 2'500'000, 5'000'000, 10'000'000});

  struct Totals {
    std::array<uint64_t, kBoundsUs.size() + 1> counts = {};
    uint64_t sum_ns = 0;
  };

  void Record(std::chrono::nanoseconds duration) {
    const int64_t us = std::chrono::ceil<std::chrono::microseconds>(duration).count();
    const size_t bucket = std::ranges::lower_bound(kBoundsUs, us) - kBoundsUs.begin();
    counts_[bucket].fetch_add(1, std::memory_order_relaxed);
    sum_ns_.fetch_add(std::max<int64_t>(duration.count(), 0), std::memory_order_relaxed);
  }

  void AddTo(Totals& totals) const {
    for (size_t i = 0; i < counts_.size(); ++i) {
      totals.counts[i] += counts_[i].load(std::memory_order_relaxed);
    }
    totals.sum_ns += sum_ns_.load(std::memory_order_relaxed);
  }

 private:
  std::array<std::atomic<uint64_t>, kBoundsUs.size() + 1> counts_ = {};
  std::atomic<uint64_t> sum_ns_ = 0;
};

}  // namespace kernelwire
