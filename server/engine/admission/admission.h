#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/admission/limits.h"
#include "server/engine/admission/quota.h"
#include "server/plan/cost.h"

namespace kernelwire {

// Bounds the calls in progress, by count and by the bytes of their messages, and the open streams.
// Thread-safe.
class Admission {
 public:
  struct Request {
    bool is_call = true;  // False for a part of a stream or of a call, which stands for it.
    int64_t bytes = 0;
    bool for_lease = false;     // Whether it uses or adds to what a lease owns.
    bool may_overdraw = false;  // Whether its bytes count, but are never refused.
  };

  // One call's share. The engine is not idle for as long as a ticket exists, even a refunded one.
  class Ticket {
   public:
    explicit Ticket(Admission& admission) : admission_(admission) { ++admission_.tickets_; }
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    absl::Status AddBytes(int64_t bytes) { return admission_.WithPushback(bytes_.Grow(bytes)); }
    // Comes before the answer, so that whoever hears it finds the room free.
    void Refund();

   private:
    friend class Admission;

    Admission& admission_;
    Quota::Share calls_;
    Quota::Share bytes_;
  };

  explicit Admission(const Limits& limits);

  // Either makes `done` hold the ticket, or runs it with the refusal and returns null.
  template <typename Result>
  std::shared_ptr<Ticket> Admit(std::string_view tenant, const Request& request,
                                absl::AnyInvocable<void(Result)>& done);
  // Counts a call whose request is still to be read: refusing is cheapest before that.
  absl::StatusOr<Quota::Share> ReserveCall(std::string_view tenant);
  // Room among the bytes in flight for what no ticket counts.
  absl::StatusOr<Quota::Share> ReserveBytes(std::string_view tenant, int64_t bytes);
  absl::StatusOr<Quota::Share> OpenStream(std::string_view tenant);
  // Unauthenticated callers may watch health, so watches have a quota of their own.
  absl::StatusOr<Quota::Share> OpenWatch(std::string_view tenant);
  // Counts a message that waits to be sent as bytes in flight.
  Quota::Share Hold(std::string_view tenant, int64_t bytes) {
    return bytes_.Overdraw(tenant, bytes);
  }

  // How long calls take from admission to their answer, which is how soon room comes free.
  void set_latency(Seconds latency) { latency_ = latency; }

  // From now on refuses with `reason` whatever is not for a lease.
  void Drain(const absl::Status& reason);
  // From now on refuses everything with `reason`.
  void Close(const absl::Status& reason);
  // OK until Drain or Close.
  absl::Status status() const;

  bool idle() const { return tickets_ == 0; }
  int64_t inflight_bytes() const { return bytes_.used(); }

 private:
  enum class Phase : uint8_t { kOpen, kDraining, kClosed };

  absl::StatusOr<std::shared_ptr<Ticket>> IssueTicket(std::string_view tenant,
                                                      const Request& request);
  // Adds to a quota's refusal how long to wait, if that can help.
  absl::Status WithPushback(absl::Status status) const;
  absl::StatusOr<Quota::Share> TakeOrPushBack(Quota& quota, std::string_view tenant,
                                              int64_t amount) const;
  void Enter(Phase phase, const absl::Status& reason);

  Quota calls_;
  Quota bytes_;
  Quota streams_;
  Quota watches_;
  std::atomic<int64_t> tickets_ = 0;
  std::atomic<Seconds> latency_{};
  std::atomic<Phase> phase_ = Phase::kOpen;

  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

template <typename Result>
std::shared_ptr<Admission::Ticket> Admission::Admit(std::string_view tenant, const Request& request,
                                                    absl::AnyInvocable<void(Result)>& done) {
  absl::StatusOr<std::shared_ptr<Ticket>> ticket = IssueTicket(tenant, request);
  if (!ticket.ok()) {
    done(ticket.status());
    return nullptr;
  }
  done = [ticket = *ticket, done = std::move(done)](Result result) mutable {
    ticket->Refund();
    done(std::move(result));
  };
  return *std::move(ticket);
}

}  // namespace kernelwire
