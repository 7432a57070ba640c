#include "server/engine/admission.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace kernelwire {

Admission::Ticket::~Ticket() {
  Refund();
  --admission_.tickets_;
}

void Admission::Ticket::Refund() {
  if (calls_ == 0) return;
  const absl::MutexLock lock(admission_.mutex_);
  admission_.calls_ -= std::exchange(calls_, 0);
  admission_.bytes_ -= std::exchange(bytes_, 0);
}

absl::StatusOr<std::shared_ptr<Admission::Ticket>> Admission::Admit(int64_t bytes) {
  auto ticket = std::make_shared<Ticket>(*this);
  ABSL_RETURN_IF_ERROR(Charge(*ticket, 1, bytes));
  return ticket;
}

void Admission::Close(const absl::Status& reason) {
  const absl::MutexLock lock(mutex_);
  status_.Update(reason);
}

absl::Status Admission::status() const {
  const absl::MutexLock lock(mutex_);
  return status_;
}

absl::Status Admission::Charge(Ticket& ticket, int64_t calls, int64_t bytes) {
  const absl::MutexLock lock(mutex_);
  if (calls > 0 && !status_.ok()) return status_;
  if (bytes > limits_.max_inflight_bytes - ticket.bytes_) {
    return RefuseAtLimit(Reason::kLimitExceeded,
                         absl::StrCat("the call moves ", ticket.bytes_ + bytes, " bytes"),
                         "max_inflight_bytes", limits_.max_inflight_bytes);
  }
  if (calls > limits_.max_inflight_calls - calls_) {
    return RefuseAtLimit(Reason::kOverloaded, "too many calls are in progress, so try again later",
                         "max_inflight_calls", limits_.max_inflight_calls);
  }
  if (bytes > limits_.max_inflight_bytes - bytes_) {
    return RefuseAtLimit(Reason::kOverloaded,
                         "the calls in progress hold too many bytes, so try again later",
                         "max_inflight_bytes", limits_.max_inflight_bytes);
  }
  calls_ += calls;
  bytes_ += bytes;
  ticket.calls_ += calls;
  ticket.bytes_ += bytes;
  return absl::OkStatus();
}

}  // namespace kernelwire
