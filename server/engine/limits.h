#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "graph/fault.h"

namespace kernelwire {

// Each is set by the server's flag of the same name.
struct Limits {
  int64_t max_message_bytes = int64_t{1} << 30;
  int64_t max_inflight_calls = 4096;
  int64_t max_inflight_bytes = int64_t{8} << 30;
  int64_t max_nodes = 100'000;
  int64_t max_tensors = 200'000;
  int64_t max_graphs = 4096;
  int64_t plan_cache_entries = 1024;
  int64_t plan_cache_bytes = int64_t{1} << 30;
  int64_t max_leases = 16'384;
  int64_t lease_ttl_ms = 60'000;
  int64_t max_lease_ttl_ms = 3'600'000;
  int64_t max_resident_tensors = 1'000'000;
  int64_t max_bound_plans = 16'384;
};

struct LimitFlag {
  std::string_view name;
  int64_t Limits::* member;
};

inline constexpr auto kLimitFlags = std::to_array<LimitFlag>({
    {"max_message_bytes", &Limits::max_message_bytes},
    {"max_inflight_calls", &Limits::max_inflight_calls},
    {"max_inflight_bytes", &Limits::max_inflight_bytes},
    {"max_nodes", &Limits::max_nodes},
    {"max_tensors", &Limits::max_tensors},
    {"max_graphs", &Limits::max_graphs},
    {"plan_cache_entries", &Limits::plan_cache_entries},
    {"plan_cache_bytes", &Limits::plan_cache_bytes},
    {"max_leases", &Limits::max_leases},
    {"lease_ttl_ms", &Limits::lease_ttl_ms},
    {"max_lease_ttl_ms", &Limits::max_lease_ttl_ms},
    {"max_resident_tensors", &Limits::max_resident_tensors},
    {"max_bound_plans", &Limits::max_bound_plans},
});

// "`problem`; --`flag` is `limit`".
inline absl::Status RefuseAtLimit(Reason reason, std::string_view problem, std::string_view flag,
                                  int64_t limit) {
  return Refuse(reason, "", absl::StrFormat("%s; --%s is %d", problem, flag, limit));
}

}  // namespace kernelwire
