#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>

namespace kernelwire {

// Lets a burst of log lines pass, and then one a second. Thread-safe, and takes no lock.
class RateLimit {
 public:
  // If this line may pass, returns how many were held back since the last that did.
  std::optional<int64_t> Pass() {
    const Clock::time_point now = Clock::now();
    Clock::time_point refilled_at = refilled_at_.load(std::memory_order_relaxed);
    while (refilled_at < now + kBurst * kPeriod) {
      if (refilled_at_.compare_exchange_weak(refilled_at, std::max(refilled_at, now) + kPeriod)) {
        return held_back_.exchange(0);
      }
    }
    held_back_.fetch_add(1, std::memory_order_relaxed);
    return std::nullopt;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int kBurst = 100;
  static constexpr std::chrono::seconds kPeriod{1};

  std::atomic<Clock::time_point> refilled_at_;  // When a whole burst may pass again.
  std::atomic<int64_t> held_back_ = 0;
};

}  // namespace kernelwire
