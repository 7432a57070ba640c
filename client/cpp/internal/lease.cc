#include "client/cpp/internal/lease.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/fork.h"
#include "graph/validate/fault.h"

namespace kernelwire::client {
namespace {

constexpr int kRenewalsPerTtl = 3;
constexpr int kRenewalsPerTtlAfterAFailure = 10;
constexpr absl::Duration kShortestRenewalPeriod = absl::Milliseconds(10);

absl::Status Exiting() { return absl::CancelledError("the program is exiting"); }

struct AllLeases {
  AllLeases() { std::atexit(Lease::CloseAll); }

  absl::Mutex mutex;
  absl::flat_hash_set<Lease*> leases ABSL_GUARDED_BY(mutex);
};

AllLeases& TheLeases() {
  static absl::NoDestructor<AllLeases> all;
  return *all;
}

}  // namespace

Lease::Lease(Transport& transport) : transport_(transport) {
  AllLeases& all = TheLeases();
  const absl::MutexLock lock(all.mutex);
  all.leases.insert(this);
}

Lease::~Lease() {
  Close();
  if (renewer_.joinable()) renewer_.join();
  AllLeases& all = TheLeases();
  const absl::MutexLock lock(all.mutex);
  all.leases.erase(this);
}

void Lease::CloseAll() {
  if (!CheckNotForked().ok()) return;
  AllLeases& all = TheLeases();
  const absl::MutexLock lock(all.mutex);
  for (Lease* lease : all.leases) lease->Close();
}

// Whoever returns from this has told the server, even if another thread is closing it too.
void Lease::Close() {
  v1::CloseLeaseRequest request;
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
    request.set_lease_id(id_);
  }
  closed_.request_stop();
  if (request.lease_id().empty()) return;
  // If the server does not hear this, the lease expires.
  const absl::Duration timeout = transport_.options().connect_timeout;
  transport_.Call(&Stub::CloseLease, request, Idempotence::kNone, timeout).IgnoreError();
  const absl::MutexLock lock(mutex_);
  id_.clear();
}

absl::StatusOr<std::string> Lease::Id() {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  const absl::MutexLock open_lock(open_mutex_);
  if (const absl::MutexLock lock(mutex_); closing_) return Exiting();
  if (const absl::MutexLock lock(mutex_); !id_.empty()) return id_;

  v1::OpenLeaseRequest request;
  request.set_ttl_ms(absl::ToInt64Milliseconds(transport_.options().lease_ttl));
  // A lease whose reply is lost holds nothing, and expires.
  ABSL_ASSIGN_OR_RETURN(const v1::OpenLeaseResponse lease,
                        transport_.Call(&Stub::OpenLease, request, Idempotence::kStateless));
  const absl::MutexLock lock(mutex_);
  if (closing_) return Exiting();
  id_ = lease.lease_id();
  ttl_ = absl::Milliseconds(lease.ttl_ms());
  renewed_at_ = absl::Now();
  transport_.SetRoute(lease.route());
  if (!renewer_.joinable()) renewer_ = std::thread([this] { RenewUntilClosed(); });
  return id_;
}

absl::StatusOr<v1::AllocateResponse> Lease::Allocate(const v1::AllocateRequest& request) {
  // The RPC has no deadline, because only its reply names the tensor.
  auto allocate = [this, request]() -> absl::StatusOr<v1::AllocateResponse> {
    v1::AllocateResponse response;
    const auto attempt = [&](grpc::ClientContext& context) {
      const std::stop_callback cancel(closed_.get_token(), [&] { context.TryCancel(); });
      return transport_.stub().Allocate(&context, request, &response);
    };
    ABSL_RETURN_IF_ERROR(transport_.Run(Idempotence::kNone, absl::InfiniteDuration(), attempt));
    return response;
  };
  const absl::Duration timeout = transport_.options().call_timeout;
  if (timeout == absl::InfiniteDuration()) return allocate();

  Allocation allocation = std::async(std::launch::async, std::move(allocate));
  if (allocation.wait_until(absl::ToChronoTime(absl::Now() + timeout)) ==
      std::future_status::ready) {
    return allocation.get();
  }
  const absl::MutexLock lock(mutex_);
  late_allocations_.push_back(std::move(allocation));
  return absl::DeadlineExceededError("the allocation timed out");
}

void Lease::Adopt(const std::string& id, const std::string& lease_id) {
  const absl::MutexLock lock(mutex_);
  lease_ids_by_id_[id] = lease_id;
}

void Lease::Forget(const std::string& id) {
  const absl::MutexLock lock(mutex_);
  lease_ids_by_id_.erase(id);
}

void Lease::ReleaseLater(v1::ReleaseRequest request) {
  const absl::MutexLock lock(mutex_);
  garbage_.push_back(std::move(request));
}

absl::Status Lease::Explain(absl::Status error, std::span<const std::string> ids) {
  if (!HasReason(error, Reason::kResidentTensorNotFound) &&
      !HasReason(error, Reason::kBoundPlanNotFound)) {
    return error;
  }
  const absl::Status lost = CheckHeld(ids, FaultsOf(error).front().field);
  return lost.ok() ? error : lost;
}

absl::Status Lease::CheckHeld(std::span<const std::string> ids, const std::string& field) {
  Renew(Idempotence::kNone, transport_.options().connect_timeout);
  const absl::MutexLock lock(mutex_);
  for (const std::string& id : ids) {
    const auto found = lease_ids_by_id_.find(id);
    if (found == lease_ids_by_id_.end() || found->second == id_) continue;
    return Refuse(Reason::kLeaseNotFound, field,
                  "the lease was lost, with its resident tensors and bound plans: it expired, or "
                  "its server is gone; upload and bind them again");
  }
  return absl::OkStatus();
}

bool Lease::ShowsLoss(const absl::Status& error, const std::string& lease_id) {
  if (!absl::IsNotFound(error) && !(absl::IsUnavailable(error) && RunBegan(error))) return false;
  absl::Duration timeout = transport_.options().call_timeout;
  {
    // After its time to live, the lease is known to be gone without an answer.
    const absl::MutexLock lock(mutex_);
    timeout = std::min(timeout, ttl_);
  }
  Renew(Idempotence::kReadOnly, timeout);
  const absl::MutexLock lock(mutex_);
  return id_ != lease_id;
}

bool Lease::Renew(Idempotence idempotence, absl::Duration timeout) {
  v1::RenewLeaseRequest request;
  {
    const absl::MutexLock lock(mutex_);
    if (id_.empty()) return false;
    request.set_lease_id(id_);
  }
  const absl::Status status =
      transport_.Call(&Stub::RenewLease, request, idempotence, timeout).status();
  const absl::MutexLock lock(mutex_);
  if (id_ != request.lease_id()) return false;
  if (status.ok()) {
    renewed_at_ = absl::Now();
  } else if (absl::IsNotFound(status) || absl::Now() > renewed_at_ + ttl_) {
    id_.clear();
    transport_.SetRoute("");
  }
  return status.ok();
}

void Lease::CollectGarbage() {
  std::vector<v1::ReleaseRequest> garbage;
  {
    const absl::MutexLock lock(mutex_);
    garbage.swap(garbage_);
    for (Allocation& late : late_allocations_) {
      if (late.wait_for(std::chrono::seconds(0)) != std::future_status::ready) continue;
      const absl::StatusOr<v1::AllocateResponse> made = late.get();
      if (made.ok()) garbage.emplace_back().add_tensor_ids(made->tensor().tensor_id());
    }
    std::erase_if(late_allocations_, [](const Allocation& late) { return !late.valid(); });
  }
  const absl::Duration timeout = transport_.options().connect_timeout;
  bool is_reachable = true;
  for (v1::ReleaseRequest& request : garbage) {
    if (is_reachable) {
      const auto released = transport_.Call(&Stub::Release, request, Idempotence::kNone, timeout);
      is_reachable = released.ok() || absl::IsNotFound(released.status());
    }
    if (!is_reachable) ReleaseLater(std::move(request));
  }
}

void Lease::RenewUntilClosed() {
  const auto has_work = [this] { return closing_ || !id_.empty(); };
  for (bool renewed = true;;) {
    absl::Duration timeout;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      const int per_ttl = renewed ? kRenewalsPerTtl : kRenewalsPerTtlAfterAFailure;
      const absl::Duration period = std::max(ttl_ / per_ttl, kShortestRenewalPeriod);
      if (mutex_.AwaitWithTimeout(absl::Condition(&closing_), period)) return;
      timeout = std::min(ttl_ / kRenewalsPerTtl, transport_.options().connect_timeout);
    }
    renewed = Renew(Idempotence::kNone, timeout);  // This loop is its retry.
    if (renewed) CollectGarbage();
  }
}

std::vector<std::string> LeasedIds(
    const google::protobuf::RepeatedPtrField<v1::Binding>& bindings) {
  std::vector<std::string> ids;
  for (const v1::Binding& binding : bindings) {
    if (binding.has_resident()) ids.push_back(binding.resident().tensor_id());
  }
  return ids;
}

std::vector<std::string> LeasedIds(const v1::ExecuteRequest& request) {
  std::vector<std::string> ids = LeasedIds(request.bindings());
  if (request.has_bound_plan_id()) ids.push_back(request.bound_plan_id());
  return ids;
}

}  // namespace kernelwire::client
