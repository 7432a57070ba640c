#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstdint>

#include "kernels/cuda/rowwise/chunks.cuh"
#include "kernels/cuda/rowwise/row_space.h"

namespace kernelwire::cuda {

// The most elements that a thread holds.
inline constexpr int kLargeShare = 4 * kFragmentSize;

// An op that writes rows holds a share while it moves another. With fewer registers it would spill.
template <typename Share, typename Op>
constexpr int kRegisters =
    Share::kCount >= kLargeShare && Op::kNeedsWholeRow && !Share::kIsPlain ? 80 : 64;

// A group's part of its row, or of its `rows` neighbouring rows. blockIdx.y counts the parts. A
// group past the last row gets an empty one, since it still has to reach the barriers.
class RowTask {
 public:
  __device__ RowTask(const RowGrid& grid, int rows, bool is_plain = false)
      : exists_(RowGroup::index() < grid.rows / rows),
        begin_(blockIdx.y * grid.part_length),
        length_(exists_
                    ? static_cast<int>(max(min(grid.length - begin_, grid.part_length), int64_t{0}))
                    : 0) {
    uint32_t row = exists_ ? RowGroup::index() * rows : 0;
    coordinates_ = {row, 0, 0};
    if (is_plain) return;  // See Chunk.
    coordinates_[0] = grid.inner_dims[0].Take(row);
    coordinates_[1] = grid.inner_dims[1].Take(row);
    coordinates_[2] = row;
  }

  __device__ int64_t begin() const { return begin_; }
  __device__ int length() const { return length_; }
  __device__ bool leads() const { return exists_ && RowGroup::rank() == 0; }

  // The row of an operand, from element `first` on.
  __device__ Row From(const RowView& view, int64_t first) const {
    int64_t offset = first * view.stride;
    ForEachIndex<RowView::kRank>(
        [&](int axis) { offset += coordinates_[axis] * view.row_strides[axis]; });
    return {.data = view.data, .type = view.type, .offset = offset, .stride = view.stride};
  }
  __device__ Row Part(const RowView& view) const { return From(view, begin_); }

  // Whether the group's registers hold all of the part.
  template <typename Share>
  __device__ bool IsOneChunk() const {
    return Share::kIsPlain || length_ <= Share::Length();
  }

  template <typename Share, typename Visit>
  __device__ void ForEachChunk(const Row& x, Visit visit) const {
    if constexpr (Share::kIsPlain) {
      visit(Share(x, 0, length_));
    } else {
#pragma unroll 1
      for (int at = 0; at < length_; at += Share::Length()) visit(Share(x, at, length_));
    }
  }

  // For a later pass, which finds the chunks that were read last still in the cache.
  template <typename Share, typename Visit>
  __device__ void ForEachChunkBackwards(const Row& x, Visit visit) const {
    if constexpr (Share::kIsPlain) {
      visit(Share(x, 0, length_));
    } else {
      int at = 0;
#pragma unroll 1
      while (at < length_) at += Share::Length();
#pragma unroll 1
      while ((at -= Share::Length()) >= 0) visit(Share(x, at, length_));
    }
  }

 private:
  bool exists_;
  int64_t begin_;
  int length_;
  std::array<uint32_t, RowView::kRank> coordinates_;
};

}  // namespace kernelwire::cuda
