#pragma once

#include <cstdint>

#include "kernels/common/attention/params.h"
#include "kernels/common/tensor_ref.h"

namespace kernelwire {

// Maps a tensor's axes, counted from the end, to those of an AttentionTensor.
struct AttentionAxes {
  static constexpr int kAbsent = -kMaxRank - 1;

  // An axis that the tensor lacks, or whose size is 1, gets a stride of 0.
  AttentionTensor Of(const TensorRef& tensor) const {
    const auto stride = [&](int axis) { return Size(tensor, axis) == 1 ? 0 : tensor.stride(axis); };
    return {.data = tensor.data,
            .type = tensor.type,
            .outer_stride = stride(outer),
            .row_stride = stride(row),
            .head_stride = stride(head),
            .last_stride = stride(last)};
  }

  static int64_t Size(const TensorRef& tensor, int axis) {
    return tensor.rank + axis >= 0 ? tensor.dim(axis) : 1;
  }

  int outer = kAbsent;
  int row = kAbsent;
  int head = kAbsent;
  int last = kAbsent;
};

// Of q, k, v and o.
inline constexpr AttentionAxes kVectorAxes = {.outer = -4, .row = -3, .head = -2, .last = -1};
// Of the mask and the softmax.
inline constexpr AttentionAxes kScoreAxes = {.outer = -4, .row = -2, .head = -3, .last = -1};
inline constexpr AttentionAxes kLseAxes = {.outer = -3, .row = -1, .head = -2};
// Of slopes, sinks and scales.
inline constexpr AttentionAxes kPerHeadAxes = {.outer = -2, .head = -1};

}  // namespace kernelwire
