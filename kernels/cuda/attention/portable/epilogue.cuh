#pragma once

#include <cstdint>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/portable/query_tile.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {

// Where a warp's accumulator lies in its sequence's part of o.
struct OutputPlace {
  int32_t first_row = 0;
  int32_t first_column = 0;
  int32_t tile_stride = 16;  // In columns, from one 16-column tile to the next.
};

// Of a tile's 16 columns, a lane holds two of each half. Adjacent lanes trade, so that even lanes
// hold four of the first half and odd lanes four of the second, and a quad stores a whole sector.
template <DataType kType, int kCount>
__device__ __forceinline__ void StoreHalfRow(const float (&row)[kCount], uint16_t* to,
                                             int32_t columns, int32_t tile_stride) {
  const bool is_odd = Lane() % 2 != 0;
  const int32_t first_column = (is_odd ? 8 : 0) + Lane() % 4 / 2 * 4;
#pragma unroll
  for (int c = 0; c < kCount; c += 4) {
    const uint32_t first = EncodePair<kType>(row[c], row[c + 1]);
    const uint32_t second = EncodePair<kType>(row[c + 2], row[c + 3]);
    const uint32_t traded = __shfl_xor_sync(~0U, is_odd ? first : second, 1);
    const uint2 four = {is_odd ? traded : first, is_odd ? second : traded};
    const int32_t column = c / 4 * tile_stride;
    if (column < columns - first_column)
      *reinterpret_cast<uint2*>(to + first_column + column) = four;
  }
}

template <int kCount>
__device__ __forceinline__ void StoreFloatRow(const float (&row)[kCount], float* to,
                                              int32_t columns, int32_t tile_stride) {
  const int32_t first_column = Lane() % 4 * 2;
#pragma unroll
  for (int c = 0; c < kCount; c += 2) {
    const int32_t column = c / 4 * tile_stride + c % 4 * 4;
    if (column < columns - first_column) {
      *reinterpret_cast<float2*>(to + first_column + column) = {row[c], row[c + 1]};
    }
  }
}

// Multiplies each row by its factor and stores it, as kType or float32. A row whose factor is 0
// becomes 0 whatever it holds. All lanes take part.
template <DataType kType, int kQueryRows, typename Output, typename PerRow>
__device__ __forceinline__ void StoreOutput(const AttentionParams& params,
                                            const QueryTile<kQueryRows>& tile, OutputPlace place,
                                            Output& output, const PerRow& factors) {
  output.ForEach([&](float& element, int r, int /*c*/) {
    element = factors[r] == 0 ? 0 : element * factors[r];
  });
#pragma unroll
  for (int r = 0; r < Output::kRows; ++r) {
    const int32_t row = place.first_row + Output::Row(r);
    const int64_t offset = tile.RowOffset(params.o, row) + place.first_column;
    const int32_t columns = row < tile.sequence.q_rows ? params.v_head_dim - place.first_column : 0;
    if (params.o.type == kType) {
      StoreHalfRow<kType>(output.at[r], static_cast<uint16_t*>(params.o.data) + offset, columns,
                          place.tile_stride);
    } else {
      StoreFloatRow(output.at[r], static_cast<float*>(params.o.data) + offset, columns,
                    place.tile_stride);
    }
  }
}

}  // namespace kernelwire::cuda
