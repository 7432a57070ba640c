#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <deque>
#include <future>
#include <limits>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "server/device/cpu/cpu_device.h"
#include "server/device/device.h"

namespace kernelwire {

// The CPU's kernels and copies, on streams whose work runs only when the test says so. New memory
// holds junk.
class FakeDevice final : public Device {
 public:
  static constexpr int kJunk = 0xAB;
  enum class Captures : uint8_t { kNone, kSucceed, kFail };

  // A polled one reports the end of work as a GPU does: to whichever thread polls the stream.
  explicit FakeDevice(bool is_polled = false) : is_polled_(is_polled) {}

  const DeviceInfo& info() const override { return cpu_->info(); }
  bool needs_polling() const override { return is_polled_; }
  bool has_own_memory() const override { return true; }

  std::byte* Allocate(MemoryKind kind, int64_t bytes) override {
    const absl::MutexLock lock(mutex_);
    if (bytes > capacity_bytes_ - allocated_bytes_) return nullptr;
    std::byte* data = cpu_->Allocate(kind, bytes);
    std::memset(data, kJunk, bytes);
    allocated_bytes_ += sizes_[data] = bytes;
    return data;
  }

  void Free(MemoryKind kind, std::byte* data) override {
    const absl::MutexLock lock(mutex_);
    allocated_bytes_ -= sizes_.extract(data).mapped();
    cpu_->Free(kind, data);
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Stream> cpu_stream, cpu_->CreateStream());
    return std::make_unique<FakeStream>(*this, std::move(cpu_stream));
  }

  // Streams that are created while this is kNone are never asked to capture.
  void set_captures(Captures captures) { captures_ = captures; }
  void set_capacity_bytes(int64_t bytes) {
    const absl::MutexLock lock(mutex_);
    capacity_bytes_ = bytes;
  }
  int64_t allocated_bytes() {
    const absl::MutexLock lock(mutex_);
    return allocated_bytes_;
  }
  // Of each live allocation.
  std::vector<int64_t> allocations() {
    const absl::MutexLock lock(mutex_);
    std::vector<int64_t> sizes;
    sizes.reserve(sizes_.size());
    for (const auto& [data, bytes] : sizes_) sizes.push_back(bytes);
    return sizes;
  }
  // The streams that have work.
  size_t running() {
    const absl::MutexLock lock(mutex_);
    return running_.size();
  }
  std::thread::id last_starter() {
    const absl::MutexLock lock(mutex_);
    return last_starter_;
  }

  // Runs the work that is `index`th oldest, waiting for it to be started if need be. With a
  // `failure`, reports that instead. Returns once the report has been dealt with.
  void Finish(size_t index = 0, const absl::Status& failure = absl::OkStatus()) {
    Running running;
    {
      const auto started = [&] { return running_.size() > index; };
      const absl::MutexLock lock(mutex_, absl::Condition(&started));
      running = std::move(running_[index]);
      running_.erase(running_.begin() + static_cast<ptrdiff_t>(index));
    }
    const absl::Status status = failure.ok() ? running.work() : failure;
    if (!is_polled_) return running.finished(status);
    std::packaged_task<void()> report([&] { std::exchange(running.finished, nullptr)(status); });
    const std::future<void> reported = report.get_future();
    running.stream->LeaveForPoll(std::move(report));
    reported.wait();
  }

 private:
  class FakeStream;
  struct Running {
    FakeStream* stream = nullptr;
    Stream::Work work;
    Stream::Finished finished;
  };

  class FakeGraph final : public CapturedGraph {
   public:
    explicit FakeGraph(Stream::Work work) : work_(std::move(work)) {}
    absl::Status Replay() const override { return work_(); }

   private:
    mutable Stream::Work work_;
  };

  class FakeStream final : public Stream {
   public:
    FakeStream(FakeDevice& device, std::unique_ptr<Stream> cpu)
        : device_(device), cpu_(std::move(cpu)) {}

    void Start(Work work, Finished finished) override {
      const absl::MutexLock lock(device_.mutex_);
      device_.last_starter_ = std::this_thread::get_id();
      device_.running_.push_back({this, std::move(work), std::move(finished)});
    }
    void LeaveForPoll(std::packaged_task<void()> report) {
      const absl::MutexLock lock(mutex_);
      report_ = std::move(report);
    }
    void Poll() override {
      std::packaged_task<void()> report;
      {
        const absl::MutexLock lock(mutex_);
        report.swap(report_);
      }
      if (report.valid()) report();
    }
    LaunchContext launch_context() const override { return cpu_->launch_context(); }
    absl::Status CopyToDevice(std::byte* to, const std::byte* pinned, int64_t bytes) override {
      return cpu_->CopyToDevice(to, pinned, bytes);
    }
    absl::Status CopyToHost(std::byte* pinned, const std::byte* from, int64_t bytes) override {
      return cpu_->CopyToHost(pinned, from, bytes);
    }
    absl::Status Zero(std::byte* data, int64_t bytes) override { return cpu_->Zero(data, bytes); }
    bool can_capture() const override { return device_.captures_ != Captures::kNone; }
    absl::StatusOr<std::unique_ptr<CapturedGraph>> Capture(Work work) override {
      if (device_.captures_ == Captures::kFail) return absl::InternalError("capture failed");
      return std::make_unique<FakeGraph>(std::move(work));
    }

   private:
    FakeDevice& device_;
    std::unique_ptr<Stream> cpu_;
    absl::Mutex mutex_;
    std::packaged_task<void()> report_;
  };

  const bool is_polled_;
  const std::unique_ptr<Device> cpu_ = OpenCpuDevice(1);
  std::atomic<Captures> captures_ = Captures::kNone;
  absl::Mutex mutex_;
  std::deque<Running> running_;
  std::thread::id last_starter_;
  std::map<std::byte*, int64_t> sizes_;
  int64_t allocated_bytes_ = 0;
  int64_t capacity_bytes_ = std::numeric_limits<int64_t>::max();
};

}  // namespace kernelwire
