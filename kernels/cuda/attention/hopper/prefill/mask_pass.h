#pragma once

// One launch that may run on a mask before the prefill kernel: a copy, if TMA cannot read it as it
// is, and a search for the keys that it hides at either end of its rows.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/common/attention/params.h"
#include "kernels/common/attention/rules.h"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/hopper/tensor_map.h"

namespace kernelwire::cuda::hopper {

// A mask's sizes, in which whatever it broadcasts counts once.
struct MaskShape {
  KW_HOST_DEVICE static MaskShape Of(const AttentionParams& params) {
    const AttentionTensor& mask = params.mask;
    return {.outer = mask.outer_stride != 0 ? params.batch : 1,
            .heads = mask.head_stride != 0 ? params.q_heads : 1,
            .rows = mask.row_stride != 0 ? params.mask_rows : 1,
            .keys = mask.last_stride != 0 ? params.mask_keys : 1};
  }

  int32_t outer = 1;
  int32_t heads = 1;
  int32_t rows = 1;
  int32_t keys = 1;
};

// For the rows of each warp tile, the keys outside which the mask hides everything.
struct MaskRanges {
  KW_HOST_DEVICE KeyRange Of(int32_t batch, WarpTile tile) const {
    return ranges[batch * outer_stride + tile.head * head_stride +
                  tile.first_row / kWarpRows * row_stride];
  }

  const KeyRange* ranges = nullptr;  // Null if they were not searched for.
  int64_t outer_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
};

// Shorter rows have too few blocks to repay the search, and a smaller call too little work.
inline constexpr int64_t kLeastSearchedKeys = 384;
inline constexpr double kLeastSearchedScores = 12e6;

// A row of the copy. A mask that broadcasts along the keys is repeated to fill one panel.
constexpr int64_t CopiedRowBytes(int64_t row_bytes) {
  return RoundUp(std::max<int64_t>(row_bytes, 1), kPanelBytes);
}

struct MaskScratch {
  // CopiedRowBytes for each row of the MaskShape. It may be null if the rows have stride 1 and
  // start on multiples of kRowAlignmentBytes.
  void* copy = nullptr;
  // One for every kWarpRows rows of each of the MaskShape's heads. Null skips the search.
  KeyRange* ranges = nullptr;
};

struct MaskPass {
  bool launched = false;
  MaskRanges ranges;
};

// Points params.mask to rows that TMA can read.
cudaError_t RunMaskPass(const MaskScratch& scratch, const Launch& launch, AttentionParams& params,
                        MaskPass& pass);

}  // namespace kernelwire::cuda::hopper
