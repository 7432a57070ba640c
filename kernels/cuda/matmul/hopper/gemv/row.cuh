#pragma once

// The one row of a in shared memory: normalized, in the order of the widened weights, and padded
// with zeros to whole slices.

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "kernels/cuda/matmul/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/gemv/ring.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"

namespace kernelwire::cuda::hopper::gemv {

template <typename Config>
class Row {
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kSliceVectors = kSliceFragments * Config::kVectors;
  static constexpr int kZeroVectors = 16;  // They come first.

 public:
  static constexpr int Bytes(int slices) {
    return (kZeroVectors + slices * kSliceVectors) * sizeof(uint4);
  }

  // Loads arrive in order, so whatever can be had goes ahead of the weights.
  CUTE_DEVICE Row(const Arguments& arguments, uint4* memory)
      : arguments_(arguments), linear_(arguments.layer.linear), vectors_(memory + kZeroVectors) {
    if (linear_.norm.present) {
      if (linear_.norm.scale != nullptr) Copy(linear_.norm.scale);
    } else if (!arguments.starts_early) {
      Copy(linear_.a.data);
    }
  }

  // Called by the whole block, once its first weights are on their way and the earlier kernels have
  // written a.
  CUTE_DEVICE void Prepare() const {
    const auto store = [&](int index, uint4 vector) {
      vectors_[index] = Config::Widener::Permute(vector);
    };
    const int padding = linear_.k / kVectorElements + threadIdx.x;
    if (padding < arguments_.slices * kSliceVectors) vectors_[padding] = {};
    if (threadIdx.x < kZeroVectors) (vectors_ - kZeroVectors)[threadIdx.x] = {};

    arguments_.fills_rings ? cute::cp_async_wait<kStages>() : cute::cp_async_wait<1>();
    if (linear_.norm.present) {
      NormalizeRow<Config::kType, kThreads>(
          linear_, 0, [&](int index) { return vectors_[index]; }, store);
    } else {
      if (arguments_.starts_early) {
        Copy(linear_.a.data);
        cute::cp_async_wait<0>();
      }
      if constexpr (BitsOf(Config::kWeightType) == 4)
        ForEachVector<kThreads>(linear_, [&](int index) { store(index, vectors_[index]); });
    }
    __syncthreads();
  }

  // This lane's vectors of mma.sync's right operand. Its column n has the numbers that meet one
  // fragment of lane n / 2 of each quad, and zeros beside them. So each fragment gets a sum of its
  // own, and the lane that has the fragment also gets that sum, which it can scale.
  //
  // 16-bit weights have no scales, and may be infinite, which times 0 is NaN. So their columns have
  // the numbers for a fragment of every lane, and all of a quad's lanes get the same sums.
  CUTE_DEVICE const uint4* Operand(int slice) const {
    const int column = Lane() / 4;
    const int fragment = slice * kSliceFragments + Lane() % 4 * kLaneFragments + column % 2;
    const bool is_zero = Config::kIsQuantized && column / 2 != Lane() % 4;
    // These zeros are in other banks than the neighbouring lanes' numbers.
    return vectors_ + (is_zero ? 1 - kZeroVectors : fragment * Config::kVectors);
  }

 private:
  CUTE_DEVICE void Copy(const void* from) const {
    ForEachVector<kThreads>(linear_, [&](int index) {
      __pipeline_memcpy_async(&vectors_[index], static_cast<const uint4*>(from) + index,
                              sizeof(uint4));
    });
    cute::cp_async_fence();
  }

  const Arguments& arguments_;
  const Linear& linear_;
  uint4* const vectors_;
};

}  // namespace kernelwire::cuda::hopper::gemv
