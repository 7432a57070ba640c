#include "client/cpp/internal/call_order.h"

#include <algorithm>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/base/thread_annotations.h"
#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/fork.h"

namespace kernelwire::client {
namespace {

struct TrackedStream {
  std::thread::id sender;
  std::weak_ptr<InFlight> stream;
};

struct AbandonedWrite {
  std::string tensor_id;
  std::shared_ptr<InFlight> write;
};

// Destroying an InFlight may wait for the server, so that never happens under the lock.
struct Records {
  absl::Mutex mutex;
  std::vector<TrackedStream> streams ABSL_GUARDED_BY(mutex);
  std::vector<AbandonedWrite> writes ABSL_GUARDED_BY(mutex);
};

Records& TheRecords() {
  static absl::NoDestructor<Records> records;
  return *records;
}

std::vector<std::shared_ptr<InFlight>> StreamsOfThisThread() {
  Records& records = TheRecords();
  std::vector<std::shared_ptr<InFlight>> streams;
  const absl::ReaderMutexLock lock(records.mutex);
  for (const TrackedStream& tracked : records.streams) {
    if (tracked.sender != std::this_thread::get_id()) continue;
    if (auto stream = tracked.stream.lock()) streams.push_back(std::move(stream));
  }
  return streams;
}

std::vector<AbandonedWrite> AbandonedWrites() {
  Records& records = TheRecords();
  const absl::ReaderMutexLock lock(records.mutex);
  return records.writes;
}

}  // namespace

void TrackStream(const std::shared_ptr<InFlight>& stream) {
  const auto known = StreamsOfThisThread();
  if (std::ranges::find(known, stream) != known.end()) return;
  Records& records = TheRecords();
  const absl::MutexLock lock(records.mutex);
  std::erase_if(records.streams, [](const TrackedStream& each) { return each.stream.expired(); });
  records.streams.push_back({std::this_thread::get_id(), stream});
}

void TrackAbandonedWrite(const std::string& tensor_id, std::shared_ptr<InFlight> write) {
  Records& records = TheRecords();
  const absl::MutexLock lock(records.mutex);
  records.writes.push_back({tensor_id, std::move(write)});
}

void ForgetAbandonedWrite(const std::string& tensor_id, const InFlight* write) {
  Records& records = TheRecords();
  std::vector<AbandonedWrite> outlives_the_lock;
  const absl::MutexLock lock(records.mutex);
  outlives_the_lock = records.writes;
  std::erase_if(records.writes, [&](const AbandonedWrite& each) {
    return each.tensor_id == tensor_id && (write == nullptr || each.write.get() == write);
  });
}

absl::Status AwaitEarlierWork(const Accesses& next, absl::Duration timeout, const InFlight* via) {
  const absl::Time deadline = absl::Now() + timeout;
  ABSL_RETURN_IF_ERROR(AwaitEarlierCalls(next, timeout, via));
  if (next.empty()) return absl::OkStatus();
  for (const auto& [tensor_id, write] : AbandonedWrites()) {
    if (next.Uses(tensor_id)) ABSL_RETURN_IF_ERROR(write->AwaitBefore(next, deadline));
  }
  return absl::OkStatus();
}

absl::Status AwaitEarlierCalls(const Accesses& next, absl::Duration timeout, const InFlight* via) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  if (next.empty()) return absl::OkStatus();
  const absl::Time deadline = absl::Now() + timeout;
  for (const std::shared_ptr<InFlight>& stream : StreamsOfThisThread()) {
    if (stream.get() != via) ABSL_RETURN_IF_ERROR(stream->AwaitBefore(next, deadline));
  }
  return absl::OkStatus();
}

}  // namespace kernelwire::client
