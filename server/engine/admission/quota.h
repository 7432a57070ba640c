#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "graph/validate/fault.h"
#include "server/engine/admission/limits.h"

namespace kernelwire {

// Something that the tenants share, with a bound on all of it and one on each tenant's part.
// Thread-safe. It must outlive its shares.
class Quota {
 public:
  struct Bound {
    int64_t amount = 0;
    Reason reason = Reason::kLimitExceeded;
    std::string source;  // "--max_leases is 8".
  };

  // An amount that one tenant holds until this is destroyed or assigned to. Not thread-safe.
  class Share {
   public:
    Share() = default;

    // OVERLOADED becomes LIMIT_EXCEEDED if the share would not fit even alone. A share that was
    // default-constructed or moved from cannot grow.
    absl::Status Grow(int64_t amount);

   private:
    friend class Quota;

    struct GiveBack {
      void operator()(Quota* quota) const;
      int64_t* tenant_used;
      int64_t amount;
    };

    std::unique_ptr<Quota, GiveBack> quota_;
  };

  // `unit` is what refusals count: "leases".
  Quota(std::string_view unit, Bound total, Bound per_tenant)
      : unit_(unit), total_(std::move(total)), per_tenant_(std::move(per_tenant)) {}
  // Each tenant may hold --tenant_share_percent of `limit`.
  Quota(std::string_view unit, const Limits& limits, Limit limit,
        Reason reason = Reason::kLimitExceeded);

  absl::StatusOr<Share> Take(std::string_view tenant, int64_t amount);
  // For what exists already. It may pass the bounds. What passes the tenant's stands only in that
  // tenant's way.
  Share Overdraw(std::string_view tenant, int64_t amount);

  int64_t used() const;
  int64_t used(std::string_view tenant) const;

 private:
  void Add(int64_t& tenant_used, int64_t amount) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Of a share that holds `held` and asks for `amount` more.
  absl::Status Refusal(int64_t held, int64_t amount, int64_t used, int64_t tenant_used) const;

  const std::string_view unit_;
  const Bound total_;
  const Bound per_tenant_;

  mutable absl::Mutex mutex_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t overdrawn_ ABSL_GUARDED_BY(mutex_) = 0;  // The part of that beyond the tenants' bounds.
  // Never shrinks: only the operator's credentials name tenants.
  absl::node_hash_map<std::string, int64_t> tenants_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
