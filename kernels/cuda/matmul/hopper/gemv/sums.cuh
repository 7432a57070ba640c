#pragma once

// From a slice's codes to the sums of a tile's columns.

#include <cstdint>

#include "kernels/cuda/matmul/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/gemv/ring.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper::gemv {

// A tile's sums from each warp. Part p is from the one that had slices p, p + kWarps and so on.
template <int kWarps>
struct TileSums {
  CUTE_DEVICE float Total(int slices, int column) const {
    float total = 0;
#pragma unroll
    for (int part = 0; part < kWarps; ++part) total += part < slices ? parts[part][column] : 0;
    return total;
  }

  float parts[kWarps][kColumns];
};

// A lane's sums for its column of each half.
template <typename Config>
class LaneSums {
  using Widener = Config::Widener;

 public:
  // `row` is Row::Operand.
  CUTE_DEVICE void Add(const Arguments& arguments, LaneSlice<Config> slice, const uint4* row) {
    // By fragment and half. Of each pair, only the one for the fragment's own column counts.
    float products[kLaneFragments][2][2] = {};
#pragma unroll
    for (int vector = 0; vector < Config::kVectors; ++vector) {
#pragma unroll
      for (int i = 0; i < kLaneFragments; ++i) {
        const uint4 right = row[i / 2 * 2 * Config::kVectors + vector];
        const uint4 upper = WidenerOf(slice, 0, i).WidenVector(slice.codes[0][i], vector);
        const uint4 lower = WidenerOf(slice, 1, i).WidenVector(slice.codes[1][i], vector);
        MultiplyAdd<Config::kType>({upper.x, lower.x, upper.y, lower.y}, right.x, right.y,
                                   products[i][0], products[i][1]);
        MultiplyAdd<Config::kType>({upper.z, lower.z, upper.w, lower.w}, right.z, right.w,
                                   products[i][0], products[i][1]);
      }
    }
    if constexpr (Config::kIsQuantized) {
      VisitDecoder(arguments.layer.scale_type, [&](auto decode) {
        for (auto& half : slice.scales) {
          for (uint32_t& code : half) code = __float_as_uint(decode(code));
        }
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < kLaneFragments; ++i) {
        const float scale =
            Config::kIsQuantized ? __uint_as_float(slice.scales[half][i % Config::kLaneBlocks]) : 1;
        sums_[half] = fmaf(products[i][half][i % 2], scale, sums_[half]);
      }
    }
  }

  // Writes each quad's totals, and starts again from 0. Called by the whole warp.
  CUTE_DEVICE void Publish(float (&part)[kColumns]) {
    const int half = Lane() % 2;
    float sum = half == 0 ? sums_[0] : sums_[1];
    if constexpr (Config::kIsQuantized) {
      sum += __shfl_xor_sync(~0U, half == 0 ? sums_[1] : sums_[0], 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
    }
    if (Lane() % 4 < 2) part[half * kHalfColumns + Lane() / 4] = sum * Widener::kDivisor;
    sums_[0] = sums_[1] = 0;
  }

 private:
  CUTE_DEVICE static Widener WidenerOf(const LaneSlice<Config>& slice, int half, int fragment) {
    if constexpr (Config::kHasZeroPoints) {
      return Widener::WithZeroCode(slice.zero_points[half][fragment % Config::kLaneBlocks]);
    } else {
      return {};
    }
  }

  float sums_[2] = {};
};

}  // namespace kernelwire::cuda::hopper::gemv
