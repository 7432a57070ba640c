#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/attention.h"

namespace kernelwire::cuda::hopper {

// The width of one TMA box, which is that of the widest swizzle.
inline constexpr int kPanelBytes = 128;

struct TensorExtent {
  int32_t outer;
  int32_t rows;
  int32_t heads;
  int32_t columns;
};

// Describes a tensor to TMA as [bytes, rows, heads, outer], to be read in boxes of `box_rows` rows
// of one panel. Whatever a box holds outside the tensor reads as 0, which pads both the last rows
// and a head_dim below the kernel's. A dimension with stride 0 gets size 1.
cudaError_t EncodeTensorMap(const AttentionTensor& tensor, TensorExtent extent, int box_rows,
                            CUtensorMap* map);

// The keys and values of a call, to be read in blocks.
struct CacheMaps {
  cudaError_t Encode(const AttentionParams& params, int block_keys);

  CUtensorMap k;
  CUtensorMap v;
  int32_t box_rows;  // A whole block, or as much of one as is sure to lie in one page.
};

}  // namespace kernelwire::cuda::hopper
