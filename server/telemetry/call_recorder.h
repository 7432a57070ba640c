#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <string_view>

#include "absl/base/optimization.h"
#include "absl/status/status.h"
#include "google/protobuf/descriptor.h"
#include "grpcpp/grpcpp.h"
#include "server/engine/execution/histogram.h"
#include "server/telemetry/log.h"
#include "server/telemetry/rate_limit.h"

namespace kernelwire {

inline constexpr int kStatusCodes = static_cast<int>(absl::StatusCode::kUnauthenticated) + 1;

// The calls of one method. Each route has its own, so counting a call needs no look-up or lock.
struct alignas(ABSL_CACHELINE_SIZE) Tally {
  const google::protobuf::MethodDescriptor& method;
  std::array<std::atomic<uint64_t>, kStatusCodes> calls_by_code = {};
  Histogram latency;
};

// Counts calls for the metrics, and logs those that fail.
class CallRecorder {
 public:
  explicit CallRecorder(Log& log) : log_(log) {}

  // Not thread-safe: add every tally before the first use of tallies().
  Tally& AddTally(const google::protobuf::MethodDescriptor& method) {
    return tallies_.emplace_back(method);
  }
  const std::deque<Tally>& tallies() const { return tallies_; }

  // Thread-safe.
  void Record(Tally& tally, const absl::Status& status, std::string_view tenant,
              const grpc::ServerContext& context);

 private:
  Log& log_;
  std::deque<Tally> tallies_;
  // One for each code, so that a flood of one failure does not hide the others.
  std::array<RateLimit, kStatusCodes> limits_by_code_;
};

}  // namespace kernelwire
