#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"

namespace kernelwire {

// More than any machine has, and as milliseconds it still fits a clock.
inline constexpr int64_t kMaxLimit = int64_t{1} << 42;

// Each is set by the server's flag of the same name. On a small host, the server starts from lower
// limits on bytes than these.
struct Limits {
  // "--max_leases is 8".
  std::string Describe(int64_t Limits::* limit) const;
  // What one tenant may hold of `total`.
  int64_t TenantShareOf(int64_t total) const {
    return std::max<int64_t>(total * tenant_share_percent / 100, 1);
  }

  // Of one request.
  int64_t max_message_bytes = int64_t{1} << 30;
  int64_t max_message_fields = 8'000'000;
  int64_t max_nodes = 100'000;
  int64_t max_tensors = 200'000;
  int64_t max_outputs = 16'384;
  // Each is about three times what Llama-3-70B takes to prefill 128k tokens in one call.
  int64_t max_call_operations = 200'000'000'000'000'000;
  int64_t max_call_bytes = 100'000'000'000'000;

  // Of all tenants together, each of which may hold this share.
  int64_t tenant_share_percent = 100;
  int64_t max_inflight_calls = 4096;
  int64_t max_inflight_bytes = int64_t{8} << 30;
  int64_t max_open_streams = 4096;
  int64_t max_leases = 16'384;
  int64_t max_resident_tensors = 1'000'000;
  int64_t max_bound_plans = 16'384;
  int64_t max_bound_plan_bytes = int64_t{16} << 30;

  int64_t max_resident_bytes = kMaxLimit;
  int64_t max_tenant_resident_bytes = kMaxLimit;

  // These refuse nothing.
  int64_t max_graphs = 4096;
  int64_t plan_cache_entries = 1024;
  int64_t plan_cache_bytes = int64_t{1} << 30;
  int64_t lease_ttl_ms = 60'000;
  int64_t max_lease_ttl_ms = 3'600'000;
};

using Limit = int64_t Limits::*;

struct LimitFlag {
  std::string_view name;
  Limit limit;
  int64_t min = 1;  // Where it is 0, that stands for a value that depends on the host or on flags.
  int64_t max = kMaxLimit;
};

inline constexpr auto kLimitFlags = std::to_array<LimitFlag>({
    {"max_message_bytes", &Limits::max_message_bytes, 0, 2'000'000'000},  // Protobuf's is 2 GiB.
    {"max_message_fields", &Limits::max_message_fields},
    {"max_nodes", &Limits::max_nodes},
    {"max_tensors", &Limits::max_tensors},
    {"max_outputs", &Limits::max_outputs},
    {"max_call_operations", &Limits::max_call_operations, 1, INT64_MAX},
    {"max_call_bytes", &Limits::max_call_bytes, 1, INT64_MAX},
    {"tenant_share_percent", &Limits::tenant_share_percent, 0, 100},
    {"max_inflight_calls", &Limits::max_inflight_calls},
    {"max_inflight_bytes", &Limits::max_inflight_bytes, 0},
    {"max_open_streams", &Limits::max_open_streams},
    {"max_leases", &Limits::max_leases},
    {"max_resident_tensors", &Limits::max_resident_tensors},
    {"max_bound_plans", &Limits::max_bound_plans},
    {"max_bound_plan_bytes", &Limits::max_bound_plan_bytes, 0},
    {"max_resident_bytes", &Limits::max_resident_bytes, 0},
    {"max_tenant_resident_bytes", &Limits::max_tenant_resident_bytes, 0},
    {"max_graphs", &Limits::max_graphs},
    {"plan_cache_entries", &Limits::plan_cache_entries},
    {"plan_cache_bytes", &Limits::plan_cache_bytes, 0},
    {"lease_ttl_ms", &Limits::lease_ttl_ms},
    {"max_lease_ttl_ms", &Limits::max_lease_ttl_ms},
});

inline std::string Limits::Describe(Limit limit) const {
  return absl::StrFormat(
      "--%s is %d", std::ranges::find(kLimitFlags, limit, &LimitFlag::limit)->name, this->*limit);
}

// "`problem`; --`flag` is `limit`".
inline absl::Status RefuseAtLimit(Reason reason, std::string_view problem, std::string_view flag,
                                  int64_t limit) {
  return Refuse(reason, "", absl::StrFormat("%s; --%s is %d", problem, flag, limit));
}

}  // namespace kernelwire
