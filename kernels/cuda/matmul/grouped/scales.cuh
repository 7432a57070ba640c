#pragma once

#include <cstdint>

#include "kernels/common/matmul.h"
#include "kernels/cuda/matmul/grouped/panel.cuh"
#include "kernels/cuda/matmul/grouped/widen.cuh"

namespace kernelwire::cuda::grouped {

// What one column's weights in one half of a step stand for.
struct alignas(8) BlockScale {
  float scale = 1;
  uint32_t zeros = 0;  // For Widener.
};

// Brings a tile's scales and zero points, which have any strides, into shared memory. A thread
// takes one half of a few columns. It loads their codes in one step and decodes them in the next,
// so that it seldom waits for memory.
template <DataType kType, int kBits, int kColumns>
class ScaleLoader {
 public:
  // Writes the scales of step 0.
  __device__ __forceinline__ ScaleLoader(const ScaledMatrix& weights, int first_column)
      : scale_(weights.scale, first_column),
        zero_point_(weights.zero_point, first_column),
        k_(static_cast<int>(weights.values.rows.size)) {
    Fetch(0);
    Advance(0);
  }

  // Writes the scales of the next step. They are ready after a barrier, and replace those of two
  // steps before.
  __device__ __forceinline__ void Advance(int step) {
    ForEachIndex<kPasses>([&](int pass) {
      const auto zero_point =
          static_cast<int32_t>(zero_codes_[pass] << zero_shifts_[pass]) >> (32 - kBits);
      Of(step, Half())[Column(pass)] = {DecodeScale(scale_codes_[pass]),
                                        Widener<kType>::template Zeros<kBits>(zero_point)};
    });
    Fetch(step + 1);
  }

  // By column of the tile.
  __device__ __forceinline__ static BlockScale* Of(int step, int half) {
    __shared__ uint2 scales[2][2][kColumns];
    return reinterpret_cast<BlockScale*>(scales[step % 2][half]);
  }

 private:
  static constexpr int kColumnsPerPass = kThreads / 2;
  static constexpr int kPasses = kColumns / kColumnsPerPass;

  __device__ __forceinline__ static int Half() {
    return static_cast<int>(threadIdx.x / kColumnsPerPass);
  }
  __device__ __forceinline__ static int Column(int pass) {
    return pass * kColumnsPerPass + static_cast<int>(threadIdx.x % kColumnsPerPass);
  }

  // Walks down this thread's columns of a matrix. Those past its edge repeat the last.
  struct Cursor {
    __device__ __forceinline__ Cursor(const Matrix& matrix, int first_column)
        : data(matrix.data),
          type(matrix.type),
          stride(matrix.rows.stride),
          block(static_cast<int>(matrix.rows.repeat)) {
      const int last = static_cast<int>(matrix.columns.size) - 1;
      ForEachIndex<kPasses>([&](int pass) {
        const int column = min(first_column + Column(pass), last);
        indices[pass] = matrix.offset +
                        column / static_cast<int>(matrix.columns.repeat) * matrix.columns.stride;
      });
      Move(Half() * kHalfK);
    }

    // By at most a step, which is at most two blocks. One block for all of K has stride 0, so then
    // the count does not matter.
    __device__ __forceinline__ void Move(int rows) {
      within += rows;
      const int blocks = (within >= block ? 1 : 0) + (within - block >= block ? 1 : 0);
      within -= blocks * block;
      ForEachIndex<kPasses>([&](int pass) { indices[pass] += blocks * stride; });
    }

    template <typename Code>
    __device__ __forceinline__ uint32_t Load(int64_t index) const {
      return __ldg(static_cast<const Code*>(data) + index);
    }

    const void* data;
    DataType type;
    int64_t stride;
    int block;
    int within = 0;  // The rows of the current block that lie behind.
    int64_t indices[kPasses];
  };

  __device__ __forceinline__ float DecodeScale(uint32_t code) const {
    using enum DataType;
    float float16 = 0;
    float unused = 0;
    DecodePair<kFloat16>(code, float16, unused);
    const float others = __uint_as_float(scale_.type == kBFloat16 ? code << 16 : code);
    if (scale_.type == kFp8E8M0) return Decode<float>(kFp8E8M0, code);
    return scale_.type == kUnset ? 1 : scale_.type == kFloat16 ? float16 : others;
  }

  // Past the end of K the codes stay as they are, and scale zeros.
  __device__ __forceinline__ void Fetch(int step) {
    using enum DataType;
    if (step * kStepK + Half() * kHalfK >= k_) return;
    ForEachIndex<kPasses>([&](int pass) {
      const int64_t index = scale_.indices[pass];
      if (scale_.type == kFp8E8M0) {
        scale_codes_[pass] = scale_.template Load<uint8_t>(index);
      } else if (scale_.type == kFloat32) {
        scale_codes_[pass] = scale_.template Load<uint32_t>(index);
      } else if (scale_.type != kUnset) {
        scale_codes_[pass] = scale_.template Load<uint16_t>(index);
      }
    });
    scale_.Move(kStepK);
    if (zero_point_.type == kUnset) return;
    ForEachIndex<kPasses>([&](int pass) {
      const int64_t bit = zero_point_.indices[pass] * kBits;
      zero_codes_[pass] = zero_point_.template Load<uint8_t>(bit >> 3);
      zero_shifts_[pass] = 32 - kBits - static_cast<int>(bit & 7);
    });
    zero_point_.Move(kStepK);
  }

  Cursor scale_;
  Cursor zero_point_;
  int k_;
  uint32_t scale_codes_[kPasses] = {};
  uint32_t zero_codes_[kPasses] = {};  // Whole bytes.
  int zero_shifts_[kPasses] = {};      // These bring each code to the top of its word.
};

}  // namespace kernelwire::cuda::grouped
