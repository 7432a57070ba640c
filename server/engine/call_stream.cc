#include "server/engine/call_stream.h"

#include <algorithm>

#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

// A request that grows by more was charged before it was parsed.
constexpr int64_t kMaxWaitingCharge = int64_t{1} << 20;

}  // namespace

void CallStream::Submit(absl::StatusOr<v1::ExecuteStreamRequest> request,
                        Done<v1::ExecuteResponse> done) {
  const absl::MutexLock lock(mutex_);
  entries_.push_back({.request = std::move(request), .done = std::move(done)});
  Advance();
  if (started_ < entries_.size()) ChargeForWaiting(entries_.back());
}

void CallStream::ChargeForWaiting(Entry& entry) {
  if (!entry.request.ok()) return;
  // What parsing has added to the message, whose own bytes the transport bounds.
  const int64_t added_bytes = static_cast<int64_t>(entry.request->SpaceUsedLong()) -
                              static_cast<int64_t>(entry.request->ByteSizeLong());
  absl::StatusOr<Quota::Share> room = engine_.admission().ReserveBytes(
      caller_.tenant, std::clamp<int64_t>(added_bytes, 0, kMaxWaitingCharge));
  if (room.ok()) {
    entry.waiting_bytes = *std::move(room);
  } else {
    entry.request = room.status();
  }
}

void CallStream::Sent() {
  const absl::MutexLock lock(mutex_);
  unsent_bytes_ -= unsent_.front();
  unsent_.pop_front();
  Advance();
}

// One thread advances at a time, which keeps the answers in order. Others leave their news for it.
void CallStream::Advance() {
  if (std::exchange(advancing_, true)) return;
  while (StartNext() || AnswerNext()) {
  }
  advancing_ = false;
}

bool CallStream::AnswerNext() {
  if (entries_.empty() || !entries_.front().result) return false;
  if (ordering_ && started_ == 1) return false;  // Its size comes first.
  absl::StatusOr<v1::ExecuteResponse> result = *std::move(entries_.front().result);
  Done<v1::ExecuteResponse> done = std::move(entries_.front().done);
  entries_.pop_front();
  --started_;
  last_answer_failed_ = !result.ok();

  mutex_.unlock();
  std::exchange(done, nullptr)(std::move(result));
  mutex_.lock();
  return true;
}

bool CallStream::StartNext() {
  if (ordering_ || started_ == entries_.size() || unsent_bytes_ >= kMaxUnsentBytes) return false;
  Entry& entry = entries_[started_];
  const bool depends = entry.request.ok() && entry.request->depends_on_previous();
  if (depends && started_ > 0) return false;
  ++started_;
  entry.waiting_bytes = {};
  unsent_.push_back(0);
  if (!entry.request.ok()) {
    entry.result = entry.request.status();
    return true;
  }
  if (depends && last_answer_failed_) {
    entry.result = Refuse(Reason::kPreviousCallFailed, "depends_on_previous",
                          "the call before this one failed, so this one did not run");
    return true;
  }

  ordering_ = true;
  auto ordered = [self = shared_from_this()](int64_t reply_bytes) {
    const absl::MutexLock lock(self->mutex_);
    self->unsent_bytes_ += self->unsent_.back() = reply_bytes;
    self->ordering_ = false;
    self->Advance();
  };
  auto finished = [self = shared_from_this(), &entry](absl::StatusOr<v1::ExecuteResponse> result) {
    const absl::MutexLock lock(self->mutex_);
    entry.result = std::move(result);
    self->Advance();
  };
  mutex_.unlock();
  engine_.ExecuteInOrder(caller_, std::move(*entry.request->mutable_call()), &pins_,
                         std::move(ordered), std::move(finished));
  mutex_.lock();
  return true;
}

}  // namespace kernelwire
