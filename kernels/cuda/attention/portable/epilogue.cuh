#pragma once

#include <cstdint>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/portable/query_tile.cuh"
#include "kernels/cuda/attention/split_merge.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {

// Where a row's accumulators go, and what normalizes them.
struct RowTarget {
  // With a factor of 0, the row becomes zeros whatever it holds.
  __device__ __forceinline__ float Normalize(float element) const {
    return factor == 0 ? 0 : element * factor;
  }

  void* data = nullptr;  // Null if the row is not written.
  float factor = 0;
};

// For a row of o that has seen all its keys.
__device__ __forceinline__ RowTarget FinishRow(const AttentionParams& params, int32_t outer,
                                               int32_t row, int32_t head, SoftmaxState state,
                                               bool writes_lse) {
  const ScoreRules<> rules(params, {}, outer, head);
  const auto [factor, lse] = rules.Finish(state.reference, state.sum);
  if (writes_lse && params.lse.present()) {
    static_cast<float*>(params.lse.data)[params.lse.Offset(outer, row, head)] = lse;
  }
  const int element_bytes = params.o.type == DataType::kFloat32 ? 4 : 2;
  return {static_cast<char*>(params.o.data) + params.o.Offset(outer, row, head) * element_bytes,
          factor * rules.v_scale()};
}

// For one that has seen only some, and goes to the partial row at `to`.
__device__ __forceinline__ RowTarget SuspendRow(float* to, int32_t v_head_dim, SoftmaxState state,
                                                bool writes_state) {
  if (writes_state) *reinterpret_cast<SoftmaxState*>(to + v_head_dim) = state;
  return {to, state.sum == 0 ? 0 : 1 / state.sum};
}

// For a row of a tile, once its block has no more keys. The target's type is TargetType.
template <int kRows>
__device__ __forceinline__ RowTarget EndRow(const TileArguments& arguments,
                                            const QueryTile<kRows>& tile, int tile_row,
                                            SoftmaxState state, bool writes_state) {
  const AttentionParams& params = arguments.params;
  const QueryRow row = tile.Row(tile_row);
  if (row.query >= tile.sequence.q_rows) return {};
  if (row.query >= tile.sequence.q_len) state = {};
  if (arguments.splits.most == 1) {
    return FinishRow(params, tile.batch, tile.sequence.q_begin + row.query, row.head, state,
                     writes_state);
  }
  const AttentionTensor& partials = arguments.splits.partials;
  float* to = static_cast<float*>(partials.data) + tile.RowOffset(partials, row) +
              blockIdx.y * PartialRowFloats(params.v_head_dim);
  return SuspendRow(to, params.v_head_dim, state, writes_state);
}

__device__ __forceinline__ DataType TargetType(const TileArguments& arguments) {
  return arguments.splits.most == 1 ? arguments.params.o.type : DataType::kFloat32;
}

// Ends the block at once if it is a split that got no keys, whose rows the merge skips.
template <int kRows>
__device__ __forceinline__ bool EndIfIdle(const TileArguments& arguments,
                                          const QueryTile<kRows>& tile) {
  if (tile.empty()) return true;
  if (arguments.splits.most == 1 || !tile.keys.empty()) return false;
  if (threadIdx.x < kRows) EndRow(arguments, tile, static_cast<int>(threadIdx.x), {}, true);
  return true;
}

// Where a warp's columns lie in a row.
struct OutputPlace {
  int32_t first_column = 0;
  int32_t tile_stride = 16;  // From one 16-column tile to the next.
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

// The float32 product leaves a lane 8 adjacent columns of every 32; see AddValues.
template <DataType kType, int kCount>
__device__ __forceinline__ void StoreFloatRow(const float (&row)[kCount], float* to,
                                              int32_t columns, int32_t tile_stride) {
  const int32_t first_column = Lane() % 4 * (IsHalf(kType) ? 2 : 8);
#pragma unroll
  for (int c = 0; c < kCount; c += 2) {
    const int32_t column = IsHalf(kType) ? c / 4 * tile_stride + c % 4 * 4 : c / 8 * 32 + c % 8;
    if (column < columns - first_column) {
      *reinterpret_cast<float2*>(to + first_column + column) = {row[c], row[c + 1]};
    }
  }
}

// Normalizes the output of products in kType, and stores it as `type`: kType or float32. All lanes
// take part, and lane r of a quad has the target of row r.
template <DataType kType, typename Output>
__device__ __forceinline__ void StoreOutput(Output& output, DataType type, int32_t v_head_dim,
                                            OutputPlace place, RowTarget own) {
#pragma unroll
  for (int r = 0; r < Output::kRows; ++r) {
    const uintptr_t address = __shfl_sync(~0U, reinterpret_cast<uintptr_t>(own.data), r, 4);
    const RowTarget target{reinterpret_cast<void*>(address), __shfl_sync(~0U, own.factor, r, 4)};
#pragma unroll
    for (float& element : output.at[r]) element = target.Normalize(element);
    const int32_t columns = target.data != nullptr ? v_head_dim - place.first_column : 0;
    if constexpr (IsHalf(kType)) {
      if (type == kType) {
        StoreHalfRow<kType>(output.at[r], static_cast<uint16_t*>(target.data) + place.first_column,
                            columns, place.tile_stride);
        continue;
      }
    }
    StoreFloatRow<kType>(output.at[r], static_cast<float*>(target.data) + place.first_column,
                         columns, place.tile_stride);
  }
}

// Merges partial rows, four columns in each lane.
class RowMerge {
 public:
  KW_HOST_DEVICE RowMerge(int parts, int v_head_dim) : merge_(parts), v_head_dim_(v_head_dim) {}

  // That a row takes.
  KW_HOST_DEVICE int warps() const { return CeilDiv(v_head_dim_, 4 * merge_.width()); }

  __device__ __forceinline__ int Column(int warp) const {
    return 4 * (warp * merge_.width() + merge_.index());
  }
  __device__ __forceinline__ bool Writes(int column) const {
    return Lane() < merge_.width() && column < v_head_dim_;
  }

  // Called by a whole warp.
  __device__ __forceinline__ PartialOutput<4> Run(const float* first, int part_stride,
                                                  int column) const {
    return merge_.Run([&](int part) -> PartialOutput<4> {
      const float* row = first + part * part_stride;
      const float4 four = *reinterpret_cast<const float4*>(row + min(column, v_head_dim_ - 4));
      return {*reinterpret_cast<const SoftmaxState*>(row + v_head_dim_),
              {four.x, four.y, four.z, four.w}};
    });
  }

 private:
  SplitMerge<4> merge_;
  int v_head_dim_;
};

__device__ __forceinline__ void StoreMerged(const PartialOutput<4>& merged, DataType type,
                                            int column, RowTarget target) {
  const auto at = [&](int c) { return target.Normalize(merged.columns[c]); };
  if (type == DataType::kFloat32) {
    static_cast<float4*>(target.data)[column / 4] = {at(0), at(1), at(2), at(3)};
    return;
  }
  const auto pair = [&](int c) {
    return type == DataType::kFloat16 ? EncodePair<DataType::kFloat16>(at(c), at(c + 1))
                                      : EncodePair<DataType::kBFloat16>(at(c), at(c + 1));
  };
  static_cast<uint2*>(target.data)[column / 4] = {pair(0), pair(2)};
}

}  // namespace kernelwire::cuda
