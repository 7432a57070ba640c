#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "server/engine/admission/limits.h"
#include "server/plan/cost.h"

namespace kernelwire {

// Work that waits for one of a fixed number of workers. Not thread-safe.
//
// The next free worker goes to the tenant that has been served least, by the estimated time of its
// work (start-time fair queueing). Nothing can be interrupted, so long work is also kept from
// taking every worker: a tenant's gets only its share of them, and all of it together leaves one
// free where there are more than two. A tenant's work starts in order, except that short work
// passes long work that is held back in this way.
//
// Short work may also overtake long work that is running, where the workers share one device. Each
// tenant may do so for as long as that work is estimated to take, so long work cannot starve.
template <typename Item>
class FairQueue {
  struct Tenant;

 public:
  // An item's use of a worker.
  class Grant {
   public:
    // Whether it may overtake the long work that is running.
    bool is_urgent() const { return is_urgent_; }

   private:
    friend class FairQueue;

    Tenant* tenant_ = nullptr;
    Seconds charge_{};
    bool is_urgent_ = false;
  };

  static constexpr Seconds kLongWork{1e-3};

  FairQueue(int workers, const Limits& limits)
      : max_long_(workers > 2 ? workers - 1 : workers),
        max_tenant_long_(limits.TenantShareOf(workers)) {}

  void Push(std::string_view tenant_name, Seconds estimate, Item item) {
    Tenant& tenant = tenants_[tenant_name];
    if (tenant.is_idle()) waiting_.push_back(&tenant);
    (estimate < kLongWork ? tenant.short_work : tenant.long_work)
        .push_back({std::move(item), std::min(estimate, kMaxCharge), ++arrivals_});
  }

  // Whether anything may start, given a free worker.
  bool CanPop() const {
    return std::ranges::any_of(waiting_, [this](Tenant* tenant) { return NextQueue(*tenant); });
  }

  // Only if CanPop.
  std::pair<Item, Grant> Pop() {
    Tenant* next = nullptr;
    for (Tenant* tenant : waiting_) {
      if (NextQueue(*tenant) && (next == nullptr || tenant->served < next->served)) next = tenant;
    }
    Queue& queue = *NextQueue(*next);
    Waiting first = std::move(queue.front());
    queue.pop_front();
    if (next->is_idle()) std::erase(waiting_, next);

    // A tenant saves up no credit while it has nothing to run.
    served_ = std::max(served_, next->served);
    next->served = served_ + first.charge;
    Grant grant;
    grant.tenant_ = next;
    grant.charge_ = first.charge;
    grant.is_urgent_ = TryToOvertake(*next, first.charge);
    CountLong(grant, 1);
    return {std::move(first.item), grant};
  }

  // Once for each Pop. Work that did not run costs its tenant nothing.
  void End(const Grant& grant, bool ran) {
    CountLong(grant, -1);
    if (!ran) grant.tenant_->served -= grant.charge_;
  }

  // For work that ran but ended too late for its caller. A tenant whose deadlines cannot be met
  // would otherwise keep its whole share of the workers busy for nobody.
  void PenalizeWaste(const Grant& grant) {
    grant.tenant_->served += std::min(kWastePenalty * grant.charge_, kMaxCharge);
  }

  template <typename Predicate>
  void EraseIf(Predicate predicate) {
    for (Tenant* tenant : waiting_) {
      for (Queue* queue : {&tenant->short_work, &tenant->long_work}) {
        std::erase_if(*queue, [&](const Waiting& each) { return predicate(each.item); });
      }
    }
    std::erase_if(waiting_, [](const Tenant* tenant) { return tenant->is_idle(); });
  }

 private:
  // An estimate can be far too high, and must not put its tenant last for long.
  static constexpr Seconds kMaxCharge{1};
  // As a multiple of the charge: a tenant that wastes every grant gets about 3% of its share.
  static constexpr double kWastePenalty = 30;

  struct Waiting {
    Item item;
    Seconds charge;
    int64_t arrival;
  };
  using Queue = std::deque<Waiting>;
  struct Tenant {
    bool is_idle() const { return short_work.empty() && long_work.empty(); }

    Queue short_work;
    Queue long_work;
    Seconds served{};
    Seconds overtaken{};  // How far it has got through the long work that has started.
    int64_t running_long = 0;
  };

  // The queue whose first item is the tenant's next to start, or null.
  Queue* NextQueue(Tenant& tenant) const {
    const bool long_may_start = !tenant.long_work.empty() && running_long_ < max_long_ &&
                                tenant.running_long < max_tenant_long_;
    if (tenant.short_work.empty()) return long_may_start ? &tenant.long_work : nullptr;
    return long_may_start && tenant.long_work.front().arrival < tenant.short_work.front().arrival
               ? &tenant.long_work
               : &tenant.short_work;
  }

  bool TryToOvertake(Tenant& tenant, Seconds charge) {
    const Seconds end = std::max(tenant.overtaken, long_ended_) + charge;
    if (charge >= kLongWork || running_long_ == 0 || end > long_started_) return false;
    tenant.overtaken = end;
    return true;
  }

  void CountLong(const Grant& grant, int change) {
    if (grant.charge_ < kLongWork) return;
    (change > 0 ? long_started_ : long_ended_) += grant.charge_;
    running_long_ += change;
    grant.tenant_->running_long += change;
  }

  const int64_t max_long_;
  const int64_t max_tenant_long_;
  absl::node_hash_map<std::string, Tenant> tenants_;
  std::vector<Tenant*> waiting_;  // Those that are not idle.
  Seconds served_{};              // Where the latest grant began.
  Seconds long_started_{};        // The charges of all long work so far.
  Seconds long_ended_{};
  int64_t running_long_ = 0;
  int64_t arrivals_ = 0;
};

}  // namespace kernelwire
