#include "server/engine/tensors/lease_table.h"

#include <openssl/rand.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"
#include "server/engine/plans/graph_registry.h"

namespace kernelwire {
namespace {

// The entry under `id`, if it is this tenant's.
auto* FindOwned(auto& entries, std::string_view tenant, std::string_view id) {
  const auto entry = entries.find(id);
  return entry != entries.end() && entry->second.tenant == tenant ? &entry->second : nullptr;
}

absl::Status NotFound(Reason reason, std::string_view field, std::string_view what) {
  return Refuse(reason, std::string(field),
                absl::StrCat(field, ": no such ", what,
                             "; it was released, its lease ended, or it is another server's"));
}

absl::Status TensorNotFound(std::string_view field) {
  return NotFound(Reason::kResidentTensorNotFound, field, "resident tensor");
}

absl::Status BoundPlanNotFound(std::string_view field) {
  return NotFound(Reason::kBoundPlanNotFound, field, "bound plan");
}

}  // namespace

std::string RandomId(std::string_view prefix) {
  std::array<char, 16> bits{};
  CHECK_EQ(RAND_bytes(reinterpret_cast<unsigned char*>(bits.data()), bits.size()), 1);
  return absl::StrCat(prefix, absl::BytesToHexString({bits.data(), bits.size()}));
}

LeaseTable::LeaseTable(const Limits& limits, Clock clock, TensorAllocator& allocator)
    : limits_(limits),
      clock_(std::move(clock)),
      allocator_(allocator),
      lease_quota_("leases", limits, &Limits::max_leases),
      bound_plan_quota_("bound plans", limits, &Limits::max_bound_plans),
      bound_plan_byte_quota_("bytes in bound plans", limits, &Limits::max_bound_plan_bytes) {}

absl::StatusOr<v1::OpenLeaseResponse> LeaseTable::Open(std::string_view tenant, int64_t ttl_ms) {
  if (ttl_ms < 0) {
    return Refuse(Reason::kInvalidValue, "ttl_ms",
                  absl::StrCat("ttl_ms is ", ttl_ms, "; expected 0 for the default, or more"));
  }
  v1::OpenLeaseResponse response;
  response.set_lease_id(RandomId("lease-"));
  response.set_ttl_ms(
      std::min(ttl_ms == 0 ? limits_.lease_ttl_ms : ttl_ms, limits_.max_lease_ttl_ms));
  const std::chrono::milliseconds ttl(response.ttl_ms());
  ABSL_ASSIGN_OR_RETURN(Quota::Share count, lease_quota_.Take(tenant, 1));

  const absl::MutexLock lock(mutex_);
  leases_[response.lease_id()] = {std::string(tenant), ttl, clock_() + ttl, std::move(count)};
  return response;
}

absl::StatusOr<v1::RenewLeaseResponse> LeaseTable::Renew(const Caller& caller,
                                                         const v1::RenewLeaseRequest& request) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(Lease* const lease,
                        FindLease(caller.tenant, request.lease_id(), "lease_id"));
  lease->expiry = clock_() + lease->ttl;
  v1::RenewLeaseResponse response;
  response.set_ttl_ms(lease->ttl.count());
  return response;
}

absl::StatusOr<v1::CloseLeaseResponse> LeaseTable::Close(const Caller& caller,
                                                         const v1::CloseLeaseRequest& request) {
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(FindLease(caller.tenant, request.lease_id(), "lease_id").status());
  EraseLease(request.lease_id());
  return v1::CloseLeaseResponse();
}

absl::Status LeaseTable::Check(std::string_view tenant, std::string_view lease_id,
                               std::string_view field) {
  const absl::MutexLock lock(mutex_);
  return FindLease(tenant, lease_id, field).status();
}

void LeaseTable::CloseExpired() {
  const absl::MutexLock lock(mutex_);
  const Time now = clock_();
  std::vector<std::string> expired;
  for (const auto& [id, lease] : leases_) {
    if (lease.expiry <= now) expired.push_back(id);
  }
  for (const std::string& id : expired) EraseLease(id);
}

absl::Status LeaseTable::AddTensor(std::string_view tenant, std::string_view lease_id,
                                   std::string_view field,
                                   std::shared_ptr<const ResidentTensor> tensor) {
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(Lease* const lease, FindLease(tenant, lease_id, field));
  allocator_.MarkOwned(*tensor);
  lease->tensors.insert(tensor->id);
  OwnedTensor& owned = tensors_[tensor->id];
  owned = {std::string(tenant), std::string(lease_id), std::move(tensor)};
  return absl::OkStatus();
}

absl::StatusOr<std::string> LeaseTable::AddBoundPlan(std::string_view tenant,
                                                     std::string_view lease_id,
                                                     std::shared_ptr<const BoundPlan> plan,
                                                     LanguageModel model) {
  const std::vector<std::string> tensor_ids = plan->fixed().resident_ids();
  std::string id = RandomId("bound-");
  ABSL_ASSIGN_OR_RETURN(Quota::Share count, bound_plan_quota_.Take(tenant, 1));
  const int64_t size_bytes =
      EstimateBytes(plan->named()) +
      (plan->as_declared() ? plan->as_declared()->named().plan->size_bytes() : 0);
  ABSL_ASSIGN_OR_RETURN(Quota::Share host_bytes, bound_plan_byte_quota_.Take(tenant, size_bytes));

  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(Lease* const lease, FindLease(tenant, lease_id, "lease_id"));
  for (const std::string& tensor_id : tensor_ids) {
    if (!tensors_.contains(tensor_id)) return TensorNotFound("bindings");  // Released meanwhile.
  }
  for (const std::string& tensor_id : tensor_ids) tensors_.at(tensor_id).bound_plans.insert(id);
  lease->bound_plans.insert(id);
  bound_plans_[id] = {std::string(tenant), std::string(lease_id), std::move(plan),
                      std::move(count),    std::move(host_bytes), std::move(model)};
  return id;
}

absl::StatusOr<v1::ReleaseResponse> LeaseTable::Release(const Caller& caller,
                                                        const v1::ReleaseRequest& request) {
  const absl::MutexLock lock(mutex_);
  for (int i = 0; i < request.tensor_ids_size(); ++i) {
    if (FindOwned(tensors_, caller.tenant, request.tensor_ids(i)) == nullptr) {
      return TensorNotFound(absl::StrCat("tensor_ids[", i, "]"));
    }
  }
  for (int i = 0; i < request.bound_plan_ids_size(); ++i) {
    if (FindOwned(bound_plans_, caller.tenant, request.bound_plan_ids(i)) == nullptr) {
      return BoundPlanNotFound(absl::StrCat("bound_plan_ids[", i, "]"));
    }
  }
  for (const std::string& id : request.bound_plan_ids()) EraseBoundPlan(id);
  for (const std::string& id : request.tensor_ids()) EraseTensor(id);
  return v1::ReleaseResponse();
}

void LeaseTable::Discard(std::string_view id) {
  const absl::MutexLock lock(mutex_);
  EraseTensor(id);
  EraseBoundPlan(id);
  EraseLease(id);
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> LeaseTable::FindTensor(
    std::string_view tenant, std::string_view id, std::string_view field) const {
  const absl::ReaderMutexLock lock(mutex_);
  const OwnedTensor* owned = FindOwned(tensors_, tenant, id);
  if (owned == nullptr) return TensorNotFound(field);
  return owned->tensor;
}

absl::StatusOr<std::shared_ptr<const BoundPlan>> LeaseTable::FindBoundPlan(
    std::string_view tenant, std::string_view id) const {
  const absl::ReaderMutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const OwnedPlan* const owned, FindValidPlan(tenant, id));
  if (owned->model.generator == nullptr) return owned->plan;
  return Refuse(Reason::kInvalidValue, "bound_plan_id",
                "bound_plan_id: it is a language model; call Generate");
}

absl::StatusOr<std::shared_ptr<Generator>> LeaseTable::FindGenerator(std::string_view tenant,
                                                                     std::string_view id) const {
  const absl::ReaderMutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const OwnedPlan* const owned, FindValidPlan(tenant, id));
  if (owned->model.generator != nullptr) return owned->model.generator;
  return Refuse(Reason::kInvalidValue, "bound_plan_id",
                "bound_plan_id: it is no language model, since its Bind had no generation");
}

absl::StatusOr<const LeaseTable::OwnedPlan*> LeaseTable::FindValidPlan(std::string_view tenant,
                                                                       std::string_view id) const {
  const OwnedPlan* owned = FindOwned(bound_plans_, tenant, id);
  if (owned == nullptr) return BoundPlanNotFound("bound_plan_id");
  if (owned->plan == nullptr) {
    return Refuse(Reason::kBoundPlanInvalidated, "bound_plan_id",
                  "bound_plan_id: a tensor that was fixed to it has been released; bind again");
  }
  return owned;
}

LeaseTable::Stats LeaseTable::stats() const {
  const absl::ReaderMutexLock lock(mutex_);
  return {.leases = std::ssize(leases_), .tensors = std::ssize(tensors_)};
}

absl::StatusOr<LeaseTable::Lease*> LeaseTable::FindLease(std::string_view tenant,
                                                         std::string_view id,
                                                         std::string_view field) {
  if (id.empty()) {
    return Refuse(Reason::kAttributeNotSet, std::string(field),
                  absl::StrCat(field, " is not set; OpenLease gives one"));
  }
  if (Lease* lease = FindOwned(leases_, tenant, id)) {
    if (lease->expiry > clock_()) return lease;
    EraseLease(id);
  }
  return Refuse(
      Reason::kLeaseNotFound, std::string(field),
      absl::StrCat(field, ": no such lease; it expired, was closed, or is another server's"));
}

void LeaseTable::EraseLease(std::string_view id) {
  const auto found = leases_.find(id);
  if (found == leases_.end()) return;
  Lease& lease = found->second;
  for (const std::string& plan_id : std::exchange(lease.bound_plans, {})) EraseBoundPlan(plan_id);
  for (const std::string& tensor_id : std::exchange(lease.tensors, {})) EraseTensor(tensor_id);
  leases_.erase(found);
}

void LeaseTable::EraseTensor(std::string_view id) {
  const auto erased = tensors_.extract(id);
  if (!erased) return;
  const OwnedTensor& owned = erased.mapped();
  if (owned.tensor.use_count() > 1) allocator_.MarkUnowned(*owned.tensor);
  leases_.at(owned.lease_id).tensors.erase(id);
  for (const std::string& plan_id : owned.bound_plans) {
    Invalidate(plan_id, bound_plans_.at(plan_id));
  }
}

void LeaseTable::EraseBoundPlan(std::string_view id) {
  const auto erased = bound_plans_.extract(id);
  if (!erased) return;
  leases_.at(erased.mapped().lease_id).bound_plans.erase(id);
  Invalidate(id, erased.mapped());
}

void LeaseTable::Invalidate(std::string_view id, OwnedPlan& owned) {
  const std::shared_ptr<const BoundPlan> plan = std::move(owned.plan);
  if (plan == nullptr) return;
  owned.host_bytes = {};
  owned.model.generator = nullptr;
  for (const std::string& tensor_id : owned.model.cache_ids) EraseTensor(tensor_id);
  for (const std::string& tensor_id : plan->fixed().resident_ids()) {
    if (const auto tensor = tensors_.find(tensor_id); tensor != tensors_.end()) {
      tensor->second.bound_plans.erase(id);
    }
  }
}

}  // namespace kernelwire
