#include "server/device/cuda_device.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/matmul/blas_lt.h"

namespace kernelwire {
namespace {

constexpr int64_t kBlasWorkspaceBytes = cuda::BlasLt::kWorkspaceBytes;
constexpr int kLeastComputeCapability = 80;

template <typename T, auto Destroy>
using Handle = std::unique_ptr<T, decltype([](T* handle) { Destroy(handle); })>;

absl::Status Check(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(what, ": ", cudaGetErrorString(error)));
}

// Any thread may come to touch CUDA, and the current device and the last error belong to the
// thread. A stale error would be blamed on the next launch.
void Enter(int ordinal) {
  cudaSetDevice(ordinal);
  cudaGetLastError();
}

class CudaLane final : public Lane {
 public:
  CudaLane(int ordinal, const cuda::BlasLt& blas) : ordinal_(ordinal), blas_(blas) {}

  absl::Status Open() {
    Enter(ordinal_);
    cudaStream_t stream = nullptr;
    ABSL_RETURN_IF_ERROR(
        Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
    stream_.reset(stream);

    constexpr int64_t kCounterBytes = kStreamCounters * sizeof(uint32_t);
    void* memory = nullptr;
    ABSL_RETURN_IF_ERROR(Check(cudaMalloc(&memory, kBlasWorkspaceBytes + kCounterBytes),
                               "allocating a stream's workspace"));
    memory_.reset(static_cast<std::byte*>(memory));
    ABSL_RETURN_IF_ERROR(Zero(memory_.get() + kBlasWorkspaceBytes, kCounterBytes));
    return Check(cudaStreamSynchronize(stream), "zeroing a stream's counters");
  }

  void Start(Work work, Finished finished) override {
    Enter(ordinal_);
    issued_ = work();
    finished_ = std::move(finished);
    awaits_poll_ = true;
  }

  void Poll() override {
    if (!awaits_poll_ || !awaits_poll_.exchange(false)) return;
    Enter(ordinal_);
    const cudaError_t state = cudaStreamQuery(stream_.get());
    if (state == cudaErrorNotReady) {
      awaits_poll_ = true;
      return;
    }
    // An error that a stream reports comes from running work, and poisons the whole context.
    absl::Status status =
        state == cudaSuccess ? issued_ : absl::UnavailableError(cudaGetErrorString(state));
    std::exchange(finished_, nullptr)(std::move(status));
  }

  Stream stream() const override {
    Stream stream;
    stream.cuda_stream = stream_.get();
    stream.blas = &blas_;
    stream.blas_workspace = {memory_.get(), kBlasWorkspaceBytes};
    stream.counters = reinterpret_cast<uint32_t*>(memory_.get() + kBlasWorkspaceBytes);
    return stream;
  }

  absl::Status CopyToDevice(std::byte* to, const std::byte* pinned, int64_t bytes) override {
    return Check(cudaMemcpyAsync(to, pinned, bytes, cudaMemcpyHostToDevice, stream_.get()),
                 "copying to the GPU");
  }
  absl::Status CopyToHost(std::byte* pinned, const std::byte* from, int64_t bytes) override {
    return Check(cudaMemcpyAsync(pinned, from, bytes, cudaMemcpyDeviceToHost, stream_.get()),
                 "copying from the GPU");
  }
  absl::Status Zero(std::byte* data, int64_t bytes) override {
    return Check(cudaMemsetAsync(data, 0, bytes, stream_.get()), "zeroing GPU memory");
  }

 private:
  const int ordinal_;
  const cuda::BlasLt& blas_;
  Handle<CUstream_st, cudaStreamDestroy> stream_;
  Handle<std::byte, cudaFree> memory_;  // cuBLASLt's workspace, then the counters.

  // The thread that clears this flag owns the two members below it.
  std::atomic<bool> awaits_poll_ = false;
  absl::Status issued_;
  Finished finished_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, DeviceInfo info, std::unique_ptr<cuda::BlasLt> blas)
      : ordinal_(ordinal), info_(std::move(info)), blas_(std::move(blas)) {}

  const DeviceInfo& info() const override { return info_; }

  std::byte* Allocate(MemoryKind kind, int64_t bytes) override {
    Enter(ordinal_);
    void* data = nullptr;
    const cudaError_t error = kind == MemoryKind::kDevice
                                  ? cudaMalloc(&data, bytes)
                                  : cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
    return error == cudaSuccess ? static_cast<std::byte*>(data) : nullptr;
  }

  void Free(MemoryKind kind, std::byte* data) override {
    Enter(ordinal_);
    kind == MemoryKind::kDevice ? cudaFree(data) : cudaFreeHost(data);
  }

  absl::StatusOr<std::unique_ptr<Lane>> CreateLane() override {
    auto lane = std::make_unique<CudaLane>(ordinal_, *blas_);
    ABSL_RETURN_IF_ERROR(lane->Open());
    return lane;
  }

 private:
  const int ordinal_;
  const DeviceInfo info_;
  const std::unique_ptr<cuda::BlasLt> blas_;
};

}  // namespace

absl::StatusOr<DeviceInfo> DescribeCudaDevice(int ordinal) {
  cudaDeviceProp properties{};
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, ordinal);
      error != cudaSuccess) {
    return absl::NotFoundError(absl::StrCat("no GPU ", ordinal, ": ", cudaGetErrorString(error)));
  }
  DeviceInfo info{
      .kind = DeviceKind::kCuda,
      .name = properties.name,
      .compute_capability = properties.major * 10 + properties.minor,
      .processors = properties.multiProcessorCount,
      .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
      .l2_bytes = properties.l2CacheSize,
      .shared_memory_bytes = static_cast<int64_t>(properties.sharedMemPerBlockOptin),
  };
  if (info.compute_capability < kLeastComputeCapability) {
    return absl::NotFoundError(absl::StrCat("GPU ", ordinal, " (", info.name, ") is sm_",
                                            info.compute_capability, "; the kernels need sm_",
                                            kLeastComputeCapability, " or later"));
  }
  return info;
}

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int ordinal) {
  ABSL_ASSIGN_OR_RETURN(DeviceInfo info, DescribeCudaDevice(ordinal));
  ABSL_RETURN_IF_ERROR(Check(cudaSetDevice(ordinal), "opening the GPU"));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<cuda::BlasLt> blas, cuda::BlasLt::Load());
  return std::make_unique<CudaDevice>(ordinal, std::move(info), std::move(blas));
}

}  // namespace kernelwire
