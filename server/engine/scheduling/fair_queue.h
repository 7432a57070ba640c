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
// The next turn goes to the tenant that has been served least, by the estimated time of its work
// (start-time fair queueing). Nothing can be interrupted, so long work is also kept from taking
// every worker: a tenant's gets only its share of them, and all of it together leaves one free
// where there are more than two. A tenant's work starts in order, except that short work passes
// long work that is held back in this way.
template <typename Item>
class FairQueue {
  struct Tenant;

 public:
  // An item's use of a worker.
  class Turn {
    friend class FairQueue;

    Tenant* tenant_ = nullptr;
    Seconds charge_{};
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
    return std::ranges::any_of(waiting_, [this](Tenant* tenant) { return NextLine(*tenant); });
  }

  // Only if CanPop.
  std::pair<Item, Turn> Pop() {
    Tenant* next = nullptr;
    for (Tenant* tenant : waiting_) {
      if (NextLine(*tenant) && (next == nullptr || tenant->served < next->served)) next = tenant;
    }
    Line& line = *NextLine(*next);
    Waiting first = std::move(line.front());
    line.pop_front();
    if (next->is_idle()) std::erase(waiting_, next);

    // A tenant saves up no credit while it has nothing to run.
    served_ = std::max(served_, next->served);
    next->served = served_ + first.charge;
    Turn turn;
    turn.tenant_ = next;
    turn.charge_ = first.charge;
    CountLong(turn, 1);
    return {std::move(first.item), turn};
  }

  // Once for each Pop. Work that did not run costs its tenant nothing.
  void End(const Turn& turn, bool ran) {
    CountLong(turn, -1);
    if (!ran) turn.tenant_->served -= turn.charge_;
  }

  // For work that ran but ended too late for its caller. A tenant whose deadlines cannot be met
  // would otherwise keep its whole share of the workers busy for nobody.
  void FineForWaste(const Turn& turn) {
    turn.tenant_->served += std::min(kWasteFine * turn.charge_, kMaxCharge);
  }

  // Removes the waiting items for which `unwanted` returns true.
  template <typename Predicate>
  void EraseIf(Predicate unwanted) {
    for (Tenant* tenant : waiting_) {
      for (Line* line : {&tenant->short_work, &tenant->long_work}) {
        std::erase_if(*line, [&](const Waiting& each) { return unwanted(each.item); });
      }
    }
    std::erase_if(waiting_, [](const Tenant* tenant) { return tenant->is_idle(); });
  }

 private:
  // An estimate can be far too high, and must not put its tenant last for long.
  static constexpr Seconds kMaxCharge{1};
  // As a multiple of the charge: a tenant that wastes every turn gets about 3% of its share.
  static constexpr double kWasteFine = 30;

  struct Waiting {
    Item item;
    Seconds charge;
    int64_t arrival;
  };
  using Line = std::deque<Waiting>;
  struct Tenant {
    bool is_idle() const { return short_work.empty() && long_work.empty(); }

    Line short_work;
    Line long_work;
    Seconds served{};
    int64_t running_long = 0;
  };

  // The line whose first item is the tenant's next to start, or null.
  Line* NextLine(Tenant& tenant) const {
    const bool long_may_start = !tenant.long_work.empty() && running_long_ < max_long_ &&
                                tenant.running_long < max_tenant_long_;
    if (tenant.short_work.empty()) return long_may_start ? &tenant.long_work : nullptr;
    return long_may_start && tenant.long_work.front().arrival < tenant.short_work.front().arrival
               ? &tenant.long_work
               : &tenant.short_work;
  }

  void CountLong(const Turn& turn, int change) {
    if (turn.charge_ < kLongWork) return;
    running_long_ += change;
    turn.tenant_->running_long += change;
  }

  const int64_t max_long_;
  const int64_t max_tenant_long_;
  absl::node_hash_map<std::string, Tenant> tenants_;
  std::vector<Tenant*> waiting_;  // Those that are not idle.
  Seconds served_{};              // Where the latest turn began.
  int64_t running_long_ = 0;
  int64_t arrivals_ = 0;
};

}  // namespace kernelwire
