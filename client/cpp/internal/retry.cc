#include "client/cpp/internal/retry.h"

#include <algorithm>
#include <optional>
#include <random>

#include "absl/status/status.h"
#include "absl/time/clock.h"

namespace kernelwire::client {
namespace {

constexpr absl::Duration kLongestBackoff = absl::Milliseconds(500);

// So that calls that failed together do not come back together.
double Jitter() {
  thread_local std::minstd_rand generator(std::random_device{}());
  return std::uniform_real_distribution(1.0, 1.5)(generator);
}

}  // namespace

std::optional<absl::Time> Retry::After(const v1::Error& error) {
  const bool is_unavailable = error.code() == static_cast<int>(absl::StatusCode::kUnavailable);
  const bool is_safe = !error.run_began() || idempotence_ != Idempotence::kNone;
  // By gRPC's convention, a negative pushback forbids a retry.
  if (error.has_retry_after_ms() ? error.retry_after_ms() < 0 : !(is_unavailable && is_safe)) {
    return std::nullopt;
  }
  const absl::Time now = absl::Now();
  deadline_ = std::min(deadline_, now + patience_);
  const absl::Time next =
      now + std::max(backoff_, absl::Milliseconds(error.retry_after_ms())) * Jitter();
  backoff_ = std::min(2 * backoff_, kLongestBackoff);
  return next < deadline_ ? std::optional(next) : std::nullopt;
}

}  // namespace kernelwire::client
