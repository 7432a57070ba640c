#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/cuda/hopper/tensor_map.h"

namespace kernelwire::cuda::hopper {

struct TensorExtent {
  int32_t outer;
  int32_t rows;
  int32_t heads;
  int32_t columns;
};

// Describes an operand to TMA as [bytes, rows, heads, outer]. The zeros that a box reads outside it
// pad both the last rows and a head_dim below the kernel's.
cudaError_t EncodeTensorMap(const AttentionTensor& tensor, TensorExtent extent, Box box,
                            CUtensorMap* map);

// The keys and values of a call, to be read in blocks.
struct CacheMaps {
  cudaError_t Encode(const AttentionParams& params, int block_keys);

  CUtensorMap k;
  CUtensorMap v;
  int32_t box_rows;  // A whole block, or as much of one as is sure to lie in one page.
};

}  // namespace kernelwire::cuda::hopper
