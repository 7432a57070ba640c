#pragma once

#include <cstdint>

#include "kernels/common/matmul.h"

namespace kernelwire::cuda {

// Where the matrix of `tensor` begins that goes with matrix number `batch` of `whole`, in elements.
// The rest of a Matrix takes divisions, so the host works it out once for all blocks.
__device__ __forceinline__ int64_t BatchOffset(const TensorRef& tensor, const TensorRef& whole,
                                               int64_t batch) {
  return batch == 0 ? 0 : Matrix(tensor, whole, batch, 1, 1).offset;
}

struct ScaledOffsets {
  __device__ __forceinline__ ScaledOffsets(const ScaledTensor& tensor, const TensorRef& whole,
                                           int64_t batch)
      : values(BatchOffset(tensor.values, whole, batch)),
        zero_point(BatchOffset(tensor.zero_point, whole, batch)),
        scale(BatchOffset(tensor.scale, whole, batch)) {}

  int64_t values;
  int64_t zero_point;
  int64_t scale;
};

}  // namespace kernelwire::cuda
