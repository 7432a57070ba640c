#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/attention.h"

namespace kernelwire::cuda::hopper {

// The columns of one TMA box: 128 bytes, the widest swizzle.
inline constexpr int kPanelColumns = 64;

struct TensorExtent {
  int32_t outer;
  int32_t rows;
  int32_t heads;
  int32_t columns;
};

// Describes a 16-bit tensor to TMA as [columns, rows, heads, outer], to be read in boxes of
// `box_rows` rows of one panel. Whatever a box holds outside the tensor reads as 0, which pads both
// the last rows and a head_dim below the kernel's. A dimension with stride 0 gets size 1.
cudaError_t EncodeTensorMap(const AttentionTensor& tensor, TensorExtent extent, int box_rows,
                            CUtensorMap* map);

}  // namespace kernelwire::cuda::hopper
