#include "server/device/cpu/cpu_device.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

#include "kernels/cpu/workers.h"
#include "server/device/task_queue.h"

namespace kernelwire {
namespace {

class CpuStream final : public Stream {
 public:
  explicit CpuStream(cpu::ThreadPool& pool) : workers_(pool) {}

  void Start(Work work, Finished finished) override {
    thread_.Post(
        [work = std::move(work), finished = std::move(finished)]() mutable { finished(work()); });
  }
  void Poll() override {}

  bool can_stop() const override { return true; }
  void set_stop_token(const std::stop_token& stop) override { workers_.set_stop_token(stop); }

  LaunchContext launch_context() const override { return {.workers = &workers_}; }

  absl::Status CopyToDevice(std::byte* to, const std::byte* pinned, int64_t bytes) override {
    std::memcpy(to, pinned, bytes);
    return absl::OkStatus();
  }
  absl::Status CopyToHost(std::byte* pinned, const std::byte* from, int64_t bytes) override {
    std::memcpy(pinned, from, bytes);
    return absl::OkStatus();
  }
  absl::Status Zero(std::byte* data, int64_t bytes) override {
    std::memset(data, 0, bytes);
    return absl::OkStatus();
  }

 private:
  mutable cpu::Workers workers_;
  TaskQueue thread_{1};
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads)
      : info_{.kind = DeviceKind::kCpu,
              .name = "CPU",
              .processors = threads,
              .memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)},
        pool_(threads) {}

  const DeviceInfo& info() const override { return info_; }
  bool needs_polling() const override { return false; }

  std::byte* Allocate(MemoryKind /*kind*/, int64_t bytes) override {
    void* data = nullptr;
    return posix_memalign(&data, kMemoryAlignment, bytes) == 0 ? static_cast<std::byte*>(data)
                                                               : nullptr;
  }
  // The allocator would keep the pages, where no limit counts them.
  void Free(MemoryKind /*kind*/, std::byte* data) override {
    const size_t page = page_bytes();
    void* first_page = data;
    size_t bytes = malloc_usable_size(data);
    if (std::align(page, page, first_page, bytes) != nullptr) {
      madvise(first_page, bytes - bytes % page, MADV_DONTNEED);
    }
    std::free(data);
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return std::make_unique<CpuStream>(pool_);
  }

 private:
  const DeviceInfo info_;
  cpu::ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Device> OpenCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

}  // namespace kernelwire
