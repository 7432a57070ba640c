#include "server/engine/models/batcher.h"

#include <algorithm>
#include <chrono>
#include <iterator>

#include "server/engine/scheduling/scheduler.h"

namespace kernelwire {
namespace {

// Merging this much takes about as long as waking a worker.
constexpr int64_t kMaxInPlaceMergeBytes = int64_t{256} << 10;
// One more launch of a small encoder costs a GPU about as much as this many more tokens.
constexpr double kVolumePerLaunch = 256;
// Ends a search for calls to batch, which holds the lock. A long queue of calls that all differ
// would otherwise take quadratic time.
constexpr int kMaxPassedOver = 256;

}  // namespace

void Batcher::Submit(Call call) {
  Queue* queue = nullptr;
  {
    const absl::MutexLock lock(mutex_);
    queue = &queues_[call.caller.tenant];
    queue->waiting.push_back(std::move(call));
  }
  Dispatch(*queue);
}

int64_t Batcher::waiting() const {
  const absl::MutexLock lock(mutex_);
  int64_t calls = 0;
  for (const auto& [tenant, queue] : queues_) calls += std::ssize(queue.waiting);
  return calls;
}

void Batcher::DropCancelled() {
  Refusals refusals;
  {
    const absl::MutexLock lock(mutex_);
    for (auto& [tenant, queue] : queues_) {
      for (auto call = queue.waiting.begin(); call != queue.waiting.end();) {
        absl::Status given_up = call->caller.GivenUp();
        if (given_up.ok()) {
          ++call;
          continue;
        }
        refusals.emplace_back(std::move(*call), std::move(given_up));
        call = queue.waiting.erase(call);
      }
      const auto waits = [](const Call& call) { return call.caller.GivenUp().ok(); };
      for (MergedCall& merged : queue.running) {
        if (std::ranges::none_of(merged.members, waits)) merged.cancel.request_stop();
      }
    }
  }
  for (auto& [call, refusal] : refusals) call.done(refusal);
}

// One thread dispatches at a time, so launches that fail at once make a loop and not a recursion.
void Batcher::Dispatch(Queue& queue) {
  Refusals refusals;
  {
    const absl::MutexLock lock(mutex_);
    if (std::exchange(queue.dispatching, true)) return;
    while (queue.launches < max_launches_) {
      Calls calls = TakeBatch(queue, refusals);
      if (calls.empty()) break;
      ++queue.launches;
      mutex_.unlock();
      Launch(queue, std::move(calls));
      mutex_.lock();
    }
    queue.dispatching = false;
  }
  for (auto& [call, refusal] : refusals) call.done(refusal);
}

Batcher::Calls Batcher::TakeBatch(Queue& queue, Refusals& refusals) const {
  BatchLayout::Batch batch(layout_);
  Calls calls;
  // The calls of the oldest one's lengths come first, and then others while padding them is cheap.
  for (const double max_padding : {0.0, kVolumePerLaunch}) {
    int passed_over = 0;
    for (auto next = queue.waiting.begin(); next != queue.waiting.end() && !batch.is_full();) {
      const auto call = next++;
      absl::Status refusal = CheckWorthRunning(call->caller, call->admitted, queue.last_run_time);
      if (!refusal.ok()) {
        refusals.emplace_back(std::move(*call), std::move(refusal));
        queue.waiting.erase(call);
      } else if (batch.Accepts(call->member, max_padding)) {
        batch.Add(call->member);
        calls.splice(calls.end(), queue.waiting, call);
      } else if (++passed_over == kMaxPassedOver) {
        break;
      }
    }
  }
  calls.sort([](const Call& a, const Call& b) { return a.admitted < b.admitted; });
  return calls;
}

void Batcher::Launch(Queue& queue, Calls calls) {
  if (Call& call = calls.front(); calls.size() == 1) {
    return call.run_alone([this, self = shared_from_this(), &queue, done = std::move(call.done)](
                              absl::StatusOr<v1::ExecuteResponse> reply) mutable {
      EndLaunch(queue, reply.ok() ? reply->timings() : v1::Timings::default_instance());
      done(std::move(reply));
    });
  }

  BatchLayout::Batch batch(layout_);
  for (const Call& call : calls) batch.Add(call.member);
  const bool is_large = batch.input_bytes() > kMaxInPlaceMergeBytes;
  mutex_.lock();
  const auto merged = queue.running.insert(queue.running.end(), {.members = std::move(calls)});
  mutex_.unlock();
  auto merge = [this, self = shared_from_this(), &queue, batch = std::move(batch),
                merged]() mutable {
    const Call& oldest = merged->members.front();
    const Caller caller{.tenant = oldest.caller.tenant, .cancelled = merged->cancel.get_token()};
    v1::ExecuteRequest request = batch.Merge();
    run_(caller, oldest.admitted, std::move(request),
         [this, self, &queue, batch = std::move(batch),
          merged](const absl::StatusOr<v1::ExecuteResponse>& reply) {
           mutex_.lock();
           Calls calls = std::move(merged->members);
           queue.running.erase(merged);
           mutex_.unlock();
           reply.ok() ? Finish(queue, std::move(calls), batch, *reply)
                      : Bisect(queue, std::move(calls));
         });
  };
  is_large ? workers_.Post(std::move(merge)) : merge();
}

void Batcher::Finish(Queue& queue, Calls calls, const BatchLayout::Batch& batch,
                     const v1::ExecuteResponse& reply) {
  EndLaunch(queue, reply.timings());  // First, so that the device works while the replies leave.
  std::vector<v1::ExecuteResponse> responses = batch.Split(reply);
  auto response = responses.begin();
  for (Call& call : calls) {
    const std::chrono::nanoseconds head_start = call.admitted - calls.front().admitted;
    v1::Timings& timings = *response->mutable_timings() = reply.timings();
    timings.set_queue_ns(std::max<int64_t>(0, timings.queue_ns() - head_start.count()));
    if (&call != &calls.front()) waits_.Record(std::chrono::nanoseconds(timings.queue_ns()));
    timings.set_batched_calls(static_cast<int32_t>(calls.size()));
    response->set_cache_hit(reply.cache_hit());
    call.done(std::move(*response++));
  }
}

// A batch's error is nobody's answer: it may be due to one member's data, and may quote it. The
// halves run again, until a call that fails does so alone.
void Batcher::Bisect(Queue& queue, Calls calls) {
  Calls first_half;
  first_half.splice(first_half.end(), calls, calls.begin(),
                    std::next(calls.begin(), std::ssize(calls) / 2));
  {
    const absl::MutexLock lock(mutex_);
    ++queue.launches;
  }
  Launch(queue, std::move(first_half));
  Launch(queue, std::move(calls));
}

void Batcher::EndLaunch(Queue& queue, const v1::Timings& timings) {
  {
    const absl::MutexLock lock(mutex_);
    --queue.launches;
    queue.last_run_time = std::chrono::nanoseconds(timings.copy_ns() + timings.device_ns());
  }
  Dispatch(queue);
}

}  // namespace kernelwire
