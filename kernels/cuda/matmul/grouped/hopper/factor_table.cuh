#pragma once

#include <algorithm>
#include <cstdint>
#include <cute/config.hpp>

#include "kernels/common/matmul.h"
#include "kernels/cuda/matmul/grouped/grouped.h"

namespace kernelwire::cuda::hopper::grouped {

// Scales or zero points, of which one may serve several experts, columns or blocks of K.
// Strides count bytes, or for INT4 nibbles.
struct FactorTable {
  struct Axis {
    CUTE_DEVICE uint32_t Offset(uint32_t index) const {
      return (repeat == 1 ? index : index / repeat) * stride;
    }

    uint32_t repeat = 1;
    uint32_t stride = 0;
  };

  // `tensor` stretches over the weights `whole`.
  static FactorTable Of(const TensorRef& tensor, const TensorRef& whole) {
    const int unit = std::max(BitsOf(tensor.type) / 8, 1);
    const auto along = [&](int axis) -> Axis {
      if (tensor.rank < -axis || tensor.dim(axis) == 1) return {};
      return {.repeat = static_cast<uint32_t>(whole.dim(axis) / tensor.dim(axis)),
              .stride = static_cast<uint32_t>(tensor.stride(axis) * unit)};
    };
    const Axis blocks = along(-2);
    FactorTable table = {.data = static_cast<const uint8_t*>(tensor.data),
                         .type = tensor.type,
                         .experts = along(-3),
                         .columns = along(-1),
                         .block_stride = blocks.stride,
                         .block_reciprocal = static_cast<uint32_t>(CeilDiv(
                             int64_t{1} << 31, CeilDiv(int64_t{blocks.repeat}, kScaleBlock)))};
    const uint64_t offsets =
        reinterpret_cast<uint64_t>(table.data) | table.experts.stride | table.columns.stride;
    table.has_byte_pairs = blocks.stride == 1 && tensor.dim(-2) % 2 == 0 && offsets % 2 == 0;
    return table;
  }

  CUTE_DEVICE uint32_t StartOf(uint32_t expert, uint32_t column) const {
    return experts.Offset(expert) + columns.Offset(column);
  }

  // The block that holds a group of kScaleBlock weights along K.
  CUTE_DEVICE uint32_t BlockOf(uint32_t group) const {
    return __umulhi(2 * group, block_reciprocal);
  }

  const uint8_t* data = nullptr;
  DataType type = DataType::kUnset;
  Axis experts;
  Axis columns;
  uint32_t block_stride = 0;
  uint32_t block_reciprocal = 0;  // 2^31 over the groups in a block, rounded up.
  bool has_byte_pairs = false;    // Whether blocks 2i and 2i + 1 are always an aligned 16-bit word.
};

}  // namespace kernelwire::cuda::hopper::grouped
