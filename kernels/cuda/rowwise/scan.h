#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/data_type.h"
#include "kernels/common/tensor_ref.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

inline constexpr int kScanWordsPerPart = 2;

// Cumulative sums along rows, in float64 or int64.
struct ScanArgs {
  TensorRef x;
  TensorRef y;
  // Optional contiguous int64, with kScanWordsPerPart for each part that a row is to be cut into.
  TensorRef scratch;
  bool exclusive = false;
  bool reverse = false;
};

// Whether LaunchScan takes these types, and so many rows with so many dimensions and elements.
bool SuitsScan(DataType x, DataType y, int rank, int64_t rows, int64_t length);

cudaError_t LaunchScan(const ScanArgs& args, LaunchSite site);

}  // namespace kernelwire::cuda
