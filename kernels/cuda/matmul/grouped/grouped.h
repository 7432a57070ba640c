#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/grouped_matmul.h"

namespace kernelwire::cuda {

inline constexpr int64_t kMaxGroups = 8192;
// Of k, of n, and of the pairs times the column tiles, which are at least kLeastTileColumns wide.
inline constexpr int64_t kMaxGroupedSize = int64_t{1} << 30;
inline constexpr int kLeastTileColumns = 64;
// The elements along K that share a scale, at the least.
inline constexpr int kScaleBlock = 32;
inline constexpr int kScratchWordsPerPair = 4;

// A grouped matmul on the tensor cores of any GPU, in two launches: a sort and the product.
//
// - a is float16 or bfloat16. b has a's type and no scale, or is FP8, FP4, INT8 or INT4.
// - Both are contiguous along K, and their lines start and end on multiples of 16 bytes.
// - Scales are float32, 16-bit floats or E8M0. Zero points have b's type, which is an integer.
//   A block of either is all of K or a multiple of kScaleBlock.
cudaError_t LaunchGroupedMatmul(const GroupedMatmulArgs& args, int32_t* scratch,
                                cudaStream_t stream);

}  // namespace kernelwire::cuda
