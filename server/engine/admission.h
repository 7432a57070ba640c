#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/limits.h"

namespace kernelwire {

// Bounds the calls in progress, by count and by the bytes of their messages. Thread-safe.
class Admission {
 public:
  // One call's share. The engine is not idle for as long as a ticket exists, even a refunded one.
  class Ticket {
   public:
    explicit Ticket(Admission& admission) : admission_(admission) { ++admission_.tickets_; }
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    absl::Status AddBytes(int64_t bytes) { return admission_.Charge(*this, 0, bytes); }
    // Comes before the answer, so that whoever hears it finds the room free.
    void Refund();

   private:
    friend class Admission;

    Admission& admission_;
    int64_t calls_ = 0;
    int64_t bytes_ = 0;
  };

  explicit Admission(const Limits& limits) : limits_(limits) {}

  absl::StatusOr<std::shared_ptr<Ticket>> Admit(int64_t bytes);

  // Refuses every later call with `reason`. The first reason stays.
  void Close(const absl::Status& reason);
  // OK until Close.
  absl::Status status() const;
  bool idle() const { return tickets_ == 0; }

 private:
  absl::Status Charge(Ticket& ticket, int64_t calls, int64_t bytes);

  const Limits limits_;
  std::atomic<int64_t> tickets_ = 0;

  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  int64_t calls_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelwire
