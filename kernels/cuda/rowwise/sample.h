#pragma once

// The kernels that select from long rows with a Shortlist. A row takes several passes, so on Hopper
// each of a few rows can have a cluster of blocks. That changes no result.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/rowwise/sampling.h"
#include "kernels/common/rowwise/top_k.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

enum class BlocksPerRow : uint8_t { kOne, kCluster };

cudaError_t LaunchSample(const SampleRows& op, BlocksPerRow blocks, LaunchSite site);

inline constexpr int64_t kMaxRadixTopK = kMaxRanked;

// The largest few of rows that suit a LogitRow. It needs no scratch.
cudaError_t LaunchRadixTopK(const TopKArgs& args, BlocksPerRow blocks, LaunchSite site);

}  // namespace kernelwire::cuda
