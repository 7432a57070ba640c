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

// The alignment of every allocation. No kernel relies on more.
inline constexpr int64_t kMemoryAlignment = 256;

enum class MemoryKind : uint8_t {
  kDevice,
  kPinned,  // Page-locked host memory, which the device can read and write directly.
};

// A CUDA graph: the launches and copies of one Stream::Work, ready to be issued again in one go.
// It holds that work's addresses, but does not own the memory behind them.
class CapturedGraph {
 public:
  virtual ~CapturedGraph() = default;

  // Call it from a Work that launches nothing else, on the stream that captured the graph.
  virtual absl::Status Replay() const = 0;
};

// A queue of device work: a CUDA stream, or a thread on the CPU. It runs one Work at a time, and
// the work of different streams overlaps.
class Stream {
 public:
  // Issues copies, fills and steps, which take effect in order.
  using Work = absl::AnyInvocable<absl::Status()>;
  // UNAVAILABLE means that the device is lost for good.
  using Finished = absl::AnyInvocable<void(absl::Status)>;

  // The addresses and sizes that Fetch and Deliver take are multiples of this.
  static constexpr int64_t kWordBytes = 16;

  virtual ~Stream() = default;

  // Never waits. `finished` runs once the device is done with all that `work` issued, also if
  // `work` failed: in Poll or on a thread of the stream's, never in Start. It may start more work.
  virtual void Start(Work work, Finished finished) = 0;
  // Thread-safe, and never waits.
  virtual void Poll() = 0;

  // Whether running work can be stopped part-way, and so can never hang the device.
  virtual bool can_stop() const { return false; }
  // Call before Start. If can_stop(), the work ends with CANCELLED soon after a stop is requested.
  virtual void set_stop_token(const std::stop_token& /*stop*/) {}
  // Call before Start. Urgent work gets each processor that other streams' kernels let go of.
  virtual void set_urgent(bool /*is_urgent*/) {}

  // For use by Work. The caller sets the launch context's `fault`.
  virtual LaunchContext launch_context() const = 0;
  virtual absl::Status CopyToDevice(std::byte* to, const std::byte* pinned, int64_t bytes) = 0;
  virtual absl::Status CopyToHost(std::byte* pinned, const std::byte* from, int64_t bytes) = 0;
  virtual absl::Status Zero(std::byte* data, int64_t bytes) = 0;

  // A call's input copy, which its Work issues first, and its output copy, which it issues last.
  // They also time the work. The defaults suit a synchronous stream, and skip a copy onto itself.
  virtual absl::Status Fetch(std::byte* to, const std::byte* pinned, int64_t bytes);
  virtual absl::Status Deliver(std::byte* pinned, const std::byte* from, int64_t bytes);
  // From the end of Fetch to the start of Deliver, once that work has finished.
  virtual std::chrono::nanoseconds device_time() const { return delivering_ - fetched_; }

  // Whether its work can wait on the device for another stream's. Such a stream runs Work in Start.
  virtual bool can_follow() const { return false; }
  // These two are for use by Work. What is issued after Follow takes effect after all that `leader`
  // had issued when it last called Lead.
  virtual absl::Status Lead() { return absl::OkStatus(); }
  virtual absl::Status Follow(const Stream& /*leader*/) { return absl::OkStatus(); }

  virtual bool can_capture() const { return false; }
  // Captures what `work` issues instead of running it; nothing runs even if the capture fails.
  // Call it from a Work that has launched nothing yet. It may wait for the device.
  virtual absl::StatusOr<std::unique_ptr<CapturedGraph>> Capture(Work work);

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
  // The granularity in which the device allocates and frees memory.
  virtual int64_t page_bytes() const { return 4096; }

  // Both may be slow and may stall every stream: go through a MemoryPool. Null if there is no room.
  virtual std::byte* Allocate(MemoryKind kind, int64_t bytes) = 0;
  virtual void Free(MemoryKind kind, std::byte* data) = 0;

  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream() = 0;
};

}  // namespace kernelwire
