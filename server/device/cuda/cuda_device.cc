#include "server/device/cuda/cuda_device.h"

#include <cuda_runtime_api.h>

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/matmul/cublaslt/blas_lt.h"
#include "server/device/cuda/cuda_calls.h"
#include "server/device/cuda/cuda_stream.h"

namespace kernelwire {
namespace {

constexpr int kLeastComputeCapability = 80;

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, DeviceInfo info, std::unique_ptr<cuda::BlasLt> blas)
      : ordinal_(ordinal), info_(std::move(info)), blas_(std::move(blas)) {}

  const DeviceInfo& info() const override { return info_; }
  bool needs_polling() const override { return true; }
  int64_t page_bytes() const override { return int64_t{2} << 20; }

  std::byte* Allocate(MemoryKind kind, int64_t bytes) override {
    EnterCuda(ordinal_);
    void* data = nullptr;
    const cudaError_t error = kind == MemoryKind::kDevice
                                  ? cudaMalloc(&data, bytes)
                                  : cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
    return error == cudaSuccess ? static_cast<std::byte*>(data) : nullptr;
  }

  void Free(MemoryKind kind, std::byte* data) override {
    EnterCuda(ordinal_);
    kind == MemoryKind::kDevice ? cudaFree(data) : cudaFreeHost(data);
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return OpenCudaStream(ordinal_, *blas_);
  }

 private:
  const int ordinal_;
  const DeviceInfo info_;
  const std::unique_ptr<cuda::BlasLt> blas_;
};

}  // namespace

absl::StatusOr<DeviceInfo> DescribeCudaDevice(int ordinal) {
  if (int driver = 0; cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) {
    return absl::NotFoundError(absl::StrCat("no GPU ", ordinal, ": no NVIDIA driver is installed"));
  }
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
  info.blas_errata = {.compute_capability = info.compute_capability,
                      .is_geforce = absl::StrContains(info.name, "GeForce")};
  if (info.compute_capability < kLeastComputeCapability) {
    return absl::NotFoundError(absl::StrCat("GPU ", ordinal, " (", info.name, ") is sm_",
                                            info.compute_capability, "; the kernels need sm_",
                                            kLeastComputeCapability, " or later"));
  }
  ABSL_RETURN_IF_ERROR(cuda::BlasLt::CheckInstalled());
  return info;
}

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int ordinal) {
  ABSL_ASSIGN_OR_RETURN(DeviceInfo info, DescribeCudaDevice(ordinal));
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(ordinal), "opening the GPU"));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<cuda::BlasLt> blas, cuda::BlasLt::Load(info.blas_errata));
  info.blas_errata = blas->errata();
  return std::make_unique<CudaDevice>(ordinal, std::move(info), std::move(blas));
}

}  // namespace kernelwire
