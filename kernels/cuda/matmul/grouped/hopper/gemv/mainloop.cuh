#pragma once

// A warp's steps. A quad has a column, and each of its lanes two fragments of a step. Their weights
// widen exactly, and a scale multiplies a fragment's dot product.

#include <cstdint>

#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/grouped/hopper/fp4.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/activations.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/ring.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper::grouped::gemv {

template <typename Format>
class Mainloop {
  static constexpr DataType kType = Format::kType;
  using Widener = WordWidener<Format::kWeightType, kType>;

 public:
  // The sums are so many times too small.
  static constexpr float kDivisor = Widener::kDivisor;

  CUTE_DEVICE Mainloop(const Arguments& arguments, const Share& share, Shared& shared)
      : arguments_(arguments), shared_(shared), share_(share), ring_(arguments, share, shared) {}

  // Starts to load, once the experts are chosen.
  CUTE_DEVICE void Start() { ring_.Fill(); }

  CUTE_DEVICE void Run() {
#pragma unroll 1
    for (auto [strip, step, left] = share_; left > 0; ++strip, step = 0) {
      const int row = arguments_.rows == 1 ? 0 : shared_.strips[strip].slot;
      typename Activations<Format>::Reader activations(row * arguments_.steps + step);
      int steps = min(left, arguments_.steps - step);
      left -= steps;
      float sum = 0;
#pragma unroll 1
      do {
        Fragment fragments[2];
        ring_.Take(fragments);
        Add(fragments, activations, sum);
        ring_.Refill();
        activations.Advance();
      } while (--steps > 0);
      shared_.partial_sums[strip + Warp()][Lane() / 4] = Format::kIsQuantized ? QuadSum(sum) : sum;
    }
  }

 private:
  CUTE_DEVICE void Add(const Fragment (&fragments)[2],
                       const Activations<Format>::Reader& activations, float& sum) const {
    uint32_t pairs[2][4 * Widener::kPairs];
    ForEachIndex<2>([&](int half) { Widen(fragments[half], pairs[half]); });
    float upper[2] = {};
    float lower[2] = {};
    const auto multiply = [&](int i, uint32_t low, uint32_t high) {
      MultiplyAdd<kType>({pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]}, low, high,
                         upper, lower);
    };
    ForEachIndex<Format::kFragmentUnits>([&](int index) {
      const uint4 unit = activations.Unit(index);
      multiply(4 * index, unit.x, unit.y);
      multiply(4 * index + 2, unit.z, unit.w);
    });
    sum = fmaf(upper[0], ScaleOf(fragments[0]), sum);
    sum = fmaf(lower[1], ScaleOf(fragments[1]), sum);
  }

  CUTE_DEVICE static void Widen(const Fragment& fragment, uint32_t* pairs) {
    Widener widener;
    if constexpr (Format::kWeightType == DataType::kInt4) {
      widener = Widener::WithZeroCode(fragment.zero_point);
    }
    const auto [x, y, z, w] = fragment.weights;
    const uint32_t words[] = {x, y, z, w};
    ForEachIndex<4>([&](int i) {
      uint32_t* own = pairs + i * Widener::kPairs;
      if constexpr (Format::kIsTiny) {
        ForEachIndex<4>([&](int pair) { own[pair] = TinyBFloat16Pair(words[i], pair); });
      } else {
        widener.Widen(words[i], own);
      }
    });
    if constexpr (Format::kWeightType == DataType::kInt8) {
      uint32_t zero[2];
      widener.Widen(__byte_perm(fragment.zero_point, 0, 0), zero);
      ForEachIndex<8>([&](int i) { pairs[i] = SubtractPairs<kType>(pairs[i], zero[0]); });
    }
  }

  CUTE_DEVICE float ScaleOf(const Fragment& fragment) const {
    if constexpr (!Format::kIsQuantized) return 1;
    const DataType type = Format::kIsMx ? DataType::kFp8E8M0 : arguments_.scales.type;
    float scale = Decode({.type = type}, fragment.scale);
    if (Format::kIsMx || Format::kBits == 8) {
      if (type == DataType::kUnset) scale = 1;
      if (type == DataType::kFp8E8M0) {
        VisitDecoder(DataType::kFp8E8M0,
                     [&](auto decode) { scale = decode(fragment.scale & 0xFF); });
      }
    }
    return scale;
  }

  const Arguments& arguments_;
  Shared& shared_;
  Share share_;
  Ring<Format> ring_;
};

}  // namespace kernelwire::cuda::hopper::grouped::gemv
