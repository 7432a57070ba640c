#include "server/engine/admission/quota.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kernelwire {

void Quota::Share::GiveBack::operator()(Quota* quota) const {
  const absl::MutexLock lock(quota->mutex_);
  quota->Add(*tenant_used, -amount);
}

absl::Status Quota::Share::Grow(int64_t amount) {
  if (amount == 0) return absl::OkStatus();
  Quota& quota = *quota_;
  GiveBack& held = quota_.get_deleter();

  absl::ReleasableMutexLock lock(quota.mutex_);
  const int64_t used = quota.used_ - quota.overdrawn_;
  const int64_t tenant_used = *held.tenant_used;
  if (amount > quota.total_.amount - used || amount > quota.per_tenant_.amount - tenant_used) {
    lock.Release();
    return quota.Refusal(held.amount, amount, used, tenant_used);
  }
  quota.Add(*held.tenant_used, amount);
  held.amount += amount;
  return absl::OkStatus();
}

Quota::Quota(std::string_view unit, const Limits& limits, Limit limit, Reason reason)
    : Quota(unit, {limits.*limit, reason, limits.Describe(limit)},
            {limits.TenantShareOf(limits.*limit), reason,
             absl::StrCat(limits.Describe(limit), " and ",
                          limits.Describe(&Limits::tenant_share_percent))}) {}

absl::StatusOr<Quota::Share> Quota::Take(std::string_view tenant, int64_t amount) {
  Share share = Overdraw(tenant, 0);
  ABSL_RETURN_IF_ERROR(share.Grow(amount));
  return share;
}

Quota::Share Quota::Overdraw(std::string_view tenant, int64_t amount) {
  Share share;
  const absl::MutexLock lock(mutex_);
  int64_t& tenant_used = tenants_[tenant];
  Add(tenant_used, amount);
  share.quota_ = {this, {&tenant_used, amount}};
  return share;
}

int64_t Quota::used() const {
  const absl::MutexLock lock(mutex_);
  return used_;
}

int64_t Quota::used(std::string_view tenant) const {
  const absl::MutexLock lock(mutex_);
  const auto found = tenants_.find(tenant);
  return found == tenants_.end() ? 0 : found->second;
}

void Quota::Add(int64_t& tenant_used, int64_t amount) {
  const int64_t bound = per_tenant_.amount;
  overdrawn_ += std::max(tenant_used + amount, bound) - std::max(tenant_used, bound);
  tenant_used += amount;
  used_ += amount;
}

absl::Status Quota::Refusal(int64_t held, int64_t amount, int64_t used, int64_t tenant_used) const {
  for (const Bound* bound : {&total_, &per_tenant_}) {
    if (amount <= bound->amount - held) continue;
    return Refuse(bound->reason == Reason::kOverloaded ? Reason::kLimitExceeded : bound->reason, "",
                  absl::StrFormat("the call needs %d %s; %s", held + amount, unit_, bound->source));
  }
  const bool is_total = amount > total_.amount - used;
  const Bound& bound = is_total ? total_ : per_tenant_;
  return Refuse(bound.reason, "",
                absl::StrFormat("%s has %d %s, and no room for %d more; %s",
                                is_total ? "the server" : "this tenant",
                                is_total ? used : tenant_used, unit_, amount, bound.source));
}

}  // namespace kernelwire
