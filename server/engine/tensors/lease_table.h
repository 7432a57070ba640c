#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/resident_tensor.h"
#include "server/engine/admission/limits.h"
#include "server/engine/admission/quota.h"
#include "server/engine/tensors/tensor_allocator.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

class Generator;

// 128 random bits in hex after `prefix`.
std::string RandomId(std::string_view prefix);

// Leases, and the resident tensors and bound plans that they own, by id. Another tenant's id is
// answered like an unknown one. `field` is where an id stands in its request. Thread-safe.
class LeaseTable {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Clock = std::function<Time()>;
  struct Stats {
    int64_t leases = 0;
    int64_t tensors = 0;
  };
  // What a bound plan has besides if it is a language model. Its cache is released with it.
  struct LanguageModel {
    std::shared_ptr<Generator> generator;
    std::vector<std::string> cache_ids;
  };

  LeaseTable(const Limits& limits, Clock clock, TensorAllocator& allocator);

  absl::StatusOr<v1::OpenLeaseResponse> Open(std::string_view tenant, int64_t ttl_ms);
  absl::StatusOr<v1::RenewLeaseResponse> Renew(const Caller& caller,
                                               const v1::RenewLeaseRequest& request);
  absl::StatusOr<v1::CloseLeaseResponse> Close(const Caller& caller,
                                               const v1::CloseLeaseRequest& request);
  absl::Status Check(std::string_view tenant, std::string_view lease_id, std::string_view field);
  void CloseExpired();

  absl::Status AddTensor(std::string_view tenant, std::string_view lease_id, std::string_view field,
                         std::shared_ptr<const ResidentTensor> tensor);
  // Returns its id.
  absl::StatusOr<std::string> AddBoundPlan(std::string_view tenant, std::string_view lease_id,
                                           std::shared_ptr<const BoundPlan> plan,
                                           LanguageModel model = {});
  // All or nothing.
  absl::StatusOr<v1::ReleaseResponse> Release(const Caller& caller,
                                              const v1::ReleaseRequest& request);
  // For a new tensor, bound plan or lease whose id nobody will learn. It may be gone already.
  void Discard(std::string_view id);

  absl::StatusOr<std::shared_ptr<const ResidentTensor>> FindTensor(std::string_view tenant,
                                                                   std::string_view id,
                                                                   std::string_view field) const;
  absl::StatusOr<std::shared_ptr<const BoundPlan>> FindBoundPlan(std::string_view tenant,
                                                                 std::string_view id) const;
  absl::StatusOr<std::shared_ptr<Generator>> FindGenerator(std::string_view tenant,
                                                           std::string_view id) const;

  Stats stats() const;

 private:
  using Ids = absl::flat_hash_set<std::string>;
  struct Lease {
    std::string tenant;
    std::chrono::milliseconds ttl;
    Time expiry;
    Quota::Share count;
    Ids tensors;
    Ids bound_plans;
  };
  struct OwnedTensor {
    std::string tenant;
    std::string lease_id;
    std::shared_ptr<const ResidentTensor> tensor;
    Ids bound_plans;  // The valid ones that it is fixed to.
  };
  struct OwnedPlan {
    std::string tenant;
    std::string lease_id;
    std::shared_ptr<const BoundPlan> plan;  // Null once one of its tensors was released.
    Quota::Share count;
    Quota::Share host_bytes;
    LanguageModel model;
  };

  absl::StatusOr<Lease*> FindLease(std::string_view tenant, std::string_view id,
                                   std::string_view field) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<const OwnedPlan*> FindValidPlan(std::string_view tenant, std::string_view id) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // These ignore an id that is already gone.
  void EraseLease(std::string_view id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EraseTensor(std::string_view id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EraseBoundPlan(std::string_view id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Invalidate(std::string_view id, OwnedPlan& owned) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Limits limits_;
  const Clock clock_;
  TensorAllocator& allocator_;
  Quota lease_quota_;
  Quota bound_plan_quota_;
  Quota bound_plan_byte_quota_;

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Lease> leases_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, OwnedTensor> tensors_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, OwnedPlan> bound_plans_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
