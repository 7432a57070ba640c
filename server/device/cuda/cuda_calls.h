#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

// What every caller of the CUDA runtime in this folder needs.

namespace kernelwire {

template <auto Destroy>
struct CudaDeleter {
  void operator()(auto* handle) const { Destroy(handle); }
};

template <typename T, auto Destroy>
using CudaHandle = std::unique_ptr<T, CudaDeleter<Destroy>>;

inline absl::Status CudaStatus(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(what, ": ", cudaGetErrorString(error)));
}

// Call before using CUDA on any thread. The current device and the last error are thread-local, and
// a stale error would be blamed on the next launch.
inline void EnterCuda(int ordinal) {
  cudaSetDevice(ordinal);
  cudaGetLastError();
}

}  // namespace kernelwire
