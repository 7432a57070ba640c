#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kMaxGemvK = 32768;         // The row must fit in shared memory.
inline constexpr int kLeastGemvByteBlock = 64;  // Of the scales of 8-bit weights.

constexpr bool IsForGemv(int64_t rows, int64_t k) { return rows == 1 && k <= kMaxGemvK; }

// The tables of `weights` and `up` have one type, and one stride along K. A column's stride, and
// each table, is under 2 GiB.
cudaError_t LaunchGemv(const Linear& linear, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
