#pragma once

// Where the warps of a block leave the accumulators of its tiles, until one epilogue at its end.

#include <cstdint>

#include "kernels/cuda/matmul/hopper/skinny/config.cuh"

namespace kernelwire::cuda::hopper {

// A tile's accumulators from each warp along K. The padding spreads rows over the banks.
template <typename Shape>
struct WarpAccumulators {
  struct Row {
    float accumulators[Shape::kWarps][Shape::kColumns];
    float padding[4];
  };

  CUTE_DEVICE float Total(int row, int column) const {
    float total = 0;
#pragma unroll
    for (const auto& warp : rows[row].accumulators) total += warp[column];
    return total;
  }

  Row rows[Shape::kRows];
};

// Every warp calls Keep for every tile. After a barrier, any thread may ask for a Total.
template <typename Shape>
class BlockReduction {
 public:
  template <typename Mainloop>
  CUTE_DEVICE void Keep(int tile, Mainloop& mainloop) {
    mainloop.Publish(partial_);
    __syncthreads();
    if (threadIdx.x < Shape::kRows * Shape::kColumns) {
      const int row = threadIdx.x / Shape::kColumns;
      const int column = threadIdx.x % Shape::kColumns;
      totals_[tile][row][column] = partial_.Total(row, column);
    }
    __syncthreads();
  }

  CUTE_DEVICE float Total(int tile, int row, int column) const {
    return totals_[tile][row][column];
  }

 private:
  static_assert(Shape::kRows * Shape::kColumns <= Shape::kThreads);

  WarpAccumulators<Shape> partial_;
  float totals_[Shape::kMaxTiles][Shape::kRows][Shape::kColumns];
};

}  // namespace kernelwire::cuda::hopper
