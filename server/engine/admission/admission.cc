#include "server/engine/admission/admission.h"

#include <algorithm>
#include <chrono>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

// Sooner, and refusing the retries would take much of the server's time.
constexpr Seconds kMinPushback{0.02};
constexpr Seconds kMaxPushback{1};

}  // namespace

Admission::Ticket::~Ticket() {
  Refund();
  --admission_.tickets_;
}

void Admission::Ticket::Refund() {
  calls_ = {};
  bytes_ = {};
}

Admission::Admission(const Limits& limits)
    : calls_("calls in progress", limits, &Limits::max_inflight_calls, Reason::kOverloaded),
      bytes_("bytes in flight", limits, &Limits::max_inflight_bytes, Reason::kOverloaded),
      streams_("open streams", limits, &Limits::max_open_streams, Reason::kOverloaded),
      watches_("health watches", limits, &Limits::max_open_streams) {}

absl::StatusOr<std::shared_ptr<Admission::Ticket>> Admission::IssueTicket(std::string_view tenant,
                                                                          const Request& request) {
  // The ticket comes first: whoever closes admission and then finds it idle has missed no call.
  auto ticket = std::make_shared<Ticket>(*this);
  if (phase_ > (request.for_lease ? Phase::kDraining : Phase::kOpen)) return status();
  // Bytes come before calls, so that a request which can never fit is not told to try again.
  ticket->bytes_ = bytes_.Overdraw(tenant, request.may_overdraw ? request.bytes : 0);
  if (!request.may_overdraw) ABSL_RETURN_IF_ERROR(ticket->AddBytes(request.bytes));
  if (request.is_call) {
    ABSL_ASSIGN_OR_RETURN(ticket->calls_, ReserveCall(tenant));
  }
  return ticket;
}

absl::StatusOr<Quota::Share> Admission::ReserveCall(std::string_view tenant) {
  return TakeOrPushBack(calls_, tenant, 1);
}

absl::StatusOr<Quota::Share> Admission::ReserveBytes(std::string_view tenant, int64_t bytes) {
  return TakeOrPushBack(bytes_, tenant, bytes);
}

absl::StatusOr<Quota::Share> Admission::OpenStream(std::string_view tenant) {
  return TakeOrPushBack(streams_, tenant, 1);
}

absl::StatusOr<Quota::Share> Admission::OpenWatch(std::string_view tenant) {
  return watches_.Take(tenant, 1);
}

absl::StatusOr<Quota::Share> Admission::TakeOrPushBack(Quota& quota, std::string_view tenant,
                                                       int64_t amount) const {
  absl::StatusOr<Quota::Share> share = quota.Take(tenant, amount);
  if (!share.ok()) return WithPushback(share.status());
  return share;
}

absl::Status Admission::WithPushback(absl::Status status) const {
  if (!absl::IsResourceExhausted(status) || FaultsOf(status)[0].reason != Reason::kOverloaded) {
    return status;
  }
  // gRPC clients wait for exactly this long, so the spread that keeps them apart comes from here.
  thread_local std::minstd_rand random(std::random_device{}());
  const Seconds wait = std::clamp(latency_.load(), kMinPushback, kMaxPushback) *
                       std::uniform_real_distribution(0.5, 1.5)(random);
  return WithRetryAfter(std::move(status), std::chrono::ceil<std::chrono::milliseconds>(wait));
}

void Admission::Drain(const absl::Status& reason) { Enter(Phase::kDraining, reason); }

void Admission::Close(const absl::Status& reason) { Enter(Phase::kClosed, reason); }

absl::Status Admission::status() const {
  const absl::MutexLock lock(mutex_);
  return status_;
}

void Admission::Enter(Phase phase, const absl::Status& reason) {
  const absl::MutexLock lock(mutex_);
  if (phase <= phase_) return;
  status_ = reason;
  phase_ = phase;
}

}  // namespace kernelwire
