#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stop_token>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "server/device/device_info.h"
#include "server/device/launch_context.h"

namespace kernelwire {

// Of every allocation, and the most that a kernel relies on.
inline constexpr int64_t kMemoryAlignment = 256;

enum class MemoryKind : uint8_t {
  kDevice,
  kPinned,  // Host memory that the device copies from and to by itself.
};

// What some work issued to a stream, kept so that it can be issued again in one go: a CUDA graph.
// It holds that work's addresses and owns nothing behind them.
class Recording {
 public:
  virtual ~Recording() = default;

  // As the whole of a Work on the stream that made it.
  virtual absl::Status Replay() const = 0;
};

// Runs one piece of work at a time. The work of different streams overlaps.
class Stream {
 public:
  // Issues copies, fills and steps, which take effect in order.
  using Work = absl::AnyInvocable<absl::Status()>;
  // UNAVAILABLE means that the device is lost for good.
  using Finished = absl::AnyInvocable<void(absl::Status)>;

  // Of the addresses and sizes that Fetch and Deliver take.
  static constexpr int64_t kWordBytes = 16;

  virtual ~Stream() = default;

  // Never waits. `finished` runs once the device is done with all that `work` issued, also if
  // `work` failed: in Poll or on a thread of the stream's, never in Start. It may start more work.
  virtual void Start(Work work, Finished finished) = 0;
  // Thread-safe, and never waits.
  virtual void Poll() = 0;

  // Whether running work can be stopped part-way, and so can never hang the device.
  virtual bool can_stop() const { return false; }
  // Before Start. If the stream can, it ends that work with CANCELLED soon after a stop is
  // requested.
  virtual void set_stop_token(const std::stop_token& /*stop*/) {}

  // For use by Work. The stream has no status block yet.
  virtual LaunchContext launch_context() const = 0;
  virtual absl::Status CopyToDevice(std::byte* to, const std::byte* pinned, int64_t bytes) = 0;
  virtual absl::Status CopyToHost(std::byte* pinned, const std::byte* from, int64_t bytes) = 0;
  virtual absl::Status Zero(std::byte* data, int64_t bytes) = 0;

  // The same two copies, as the first and the last thing that a Work issues. The defaults suit a
  // stream whose work takes effect as it is issued, and copy nothing from an address to itself.
  virtual absl::Status Fetch(std::byte* to, const std::byte* pinned, int64_t bytes);
  virtual absl::Status Deliver(std::byte* pinned, const std::byte* from, int64_t bytes);
  // From the end of Fetch to the start of Deliver, once that work has finished.
  virtual std::chrono::nanoseconds device_time() const { return delivering_ - fetched_; }

  virtual bool can_record() const { return false; }
  // For use by Work that has issued nothing yet. What `work` issues does not take effect, also if
  // this fails. It may wait for the device.
  virtual absl::StatusOr<std::unique_ptr<Recording>> Record(Work work);

 private:
  std::chrono::steady_clock::time_point fetched_;
  std::chrono::steady_clock::time_point delivering_;
};

// Memory and streams; nothing about ops. Thread-safe. It must outlive what it hands out.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  // Whether work finishes only in Stream::Poll.
  virtual bool needs_polling() const = 0;

  // If not, its memory is the host's, and nothing needs staging on its way there.
  virtual bool has_own_memory() const { return info().kind != DeviceKind::kCpu; }
  // The least that an allocation takes, and that freeing one gives back.
  virtual int64_t page_bytes() const { return 4096; }

  // Both may be slow and may stall every stream: go through a MemoryPool. Null if there is no room.
  virtual std::byte* Allocate(MemoryKind kind, int64_t bytes) = 0;
  virtual void Free(MemoryKind kind, std::byte* data) = 0;

  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream() = 0;
};

}  // namespace kernelwire
