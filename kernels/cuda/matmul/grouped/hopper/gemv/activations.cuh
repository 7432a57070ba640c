#pragma once

// The rows of a in shared memory, as the MMA's B operand.
//
// Each lane is to get the dot products of its own two fragments, since each may have another scale.
// Those are in rows g and g + 8 of the A operand, and in the part of K that belongs to lane t of
// the quad. So columns 2t and 2t + 1 of B have their activations in that part, and zeros elsewhere.
// 16-bit weights have no scales, and may be infinite. So B then has no zeros, and all the lanes of
// a quad get its whole sum.

#include <cstdint>
#include <cute/arch/copy_sm80.hpp>

#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/matmul/grouped/hopper/fp4.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/ring.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"

namespace kernelwire::cuda::hopper::grouped::gemv {

// Shared memory has a step of zeros, the rows in whole steps, and the norm's scale.
template <typename Format>
class Activations {
  static constexpr int kStepUnits = Format::kStepUnits;

 public:
  static int SharedBytes(const Arguments& arguments) {
    const int rows = arguments.rows + (arguments.norm.present ? 1 : 0);
    return (1 + rows * arguments.steps) * kStepUnits * static_cast<int>(sizeof(uint4));
  }

  // One lane's way through the steps.
  class Reader {
   public:
    CUTE_DEVICE explicit Reader(int step) {
      const int column = Lane() / 4;
      const int part = Format::kIsQuantized ? column / 2 : Lane() % 4;
      const bool has_activations = Lane() % 4 == part;
      const uint32_t first = (part + column % 2 * 4) * Format::kFragmentUnits;
      // The lanes that read zeros keep off the banks of those next to them.
      const int unit =
          has_activations ? (1 + step) * kStepUnits + Swizzled(first) : (first + 1) % 4;
      address_ = cute::cast_smem_ptr_to_uint(Units() + unit);
      stride_ = has_activations ? kStepUnits * sizeof(uint4) : 0;
      asm volatile("" : "+r"(stride_));  // Or every step would work it out again.
    }

    CUTE_DEVICE void Advance() { address_ += stride_; }

    CUTE_DEVICE uint4 Unit(int index) const {
      return LoadShared(address_ + index * uint32_t{sizeof(uint4)});
    }

   private:
    uint32_t address_;
    uint32_t stride_;
  };

  CUTE_DEVICE explicit Activations(const Arguments& arguments) : arguments_(arguments) {}

  // Commits one group of copies.
  CUTE_DEVICE void Fetch() const {
    if (threadIdx.x < kStepUnits) Units()[threadIdx.x] = {};
    const Rows& a = arguments_.a;
    const uint32_t units = arguments_.k / kUnitElements;
    ForEachUnit([&](uint32_t index, uint4& unit) {
      const uint32_t row = index / RowUnits();
      const uint32_t place = index % RowUnits();
      const auto copy = [&](const void* from, uint4& to) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(cute::cast_smem_ptr_to_uint(&to)),
                       "l"(static_cast<const uint4*>(from) + min(place, units - 1)),
                       "r"(place < units ? 16 : 0)
                     : "memory");
      };
      copy(static_cast<const uint16_t*>(a.data) + row * a.stride, unit);
      if (arguments_.norm.present) copy(arguments_.norm.scale, (&unit)[RowUnits()]);
    });
    cute::cp_async_fence();
  }

  // Once that group has arrived. Ends with a barrier. Returns the power of two by which sums are
  // too small.
  CUTE_DEVICE float Prepare() const {
    if (arguments_.norm.present) Normalize();
    int exponent = kTinyExponent;
    if constexpr (Format::kIsTiny) exponent = min(Headroom(), kTinyExponent);
    if constexpr (Format::kBits == 4) {
      ForEachUnit([&](uint32_t, uint4& unit) {
        const auto scaled = [&](uint32_t pair) {
          if (!Format::kIsTiny) return pair;
          return MultiplyPairs<Format::kType>(pair, (127 + exponent) * 0x00800080);
        };
        const auto [x, y, z, w] = WordWidener<Format::kWeightType, Format::kType>::Permute(unit);
        unit = {scaled(x), scaled(y), scaled(z), scaled(w)};
      });
    }
    __syncthreads();
    return __int_as_float((127 + kTinyExponent - exponent) << 23);
  }

 private:
  using Vector = FloatVector<Format::kType>;

  CUTE_DEVICE static uint4* Units() {
    return DynamicMemory() + Ring<Format>::kBytes / sizeof(uint4);
  }

  // The second half of a step takes other banks than the first. Units stay within their 128 bytes:
  // otherwise cp.async makes a request of each, and every SM sends them to the same lines of L2.
  CUTE_DEVICE static uint32_t Swizzled(uint32_t unit) {
    return Format::kIsQuantized && unit % kStepUnits >= kStepUnits / 2 ? unit ^ 4 : unit;
  }

  CUTE_DEVICE uint32_t RowUnits() const { return arguments_.steps * kStepUnits; }

  // A thread always has the same units, and so needs no barrier between its passes over them.
  template <typename Visit>
  CUTE_DEVICE void ForEachUnit(Visit visit) const {
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < arguments_.rows * RowUnits(); index += kThreads) {
      visit(index, Units()[kStepUnits + Swizzled(index)]);
    }
  }

  CUTE_DEVICE void Normalize() const {
    __shared__ __align__(16) float of_warps[kWarps];
    float squares = 0;
    ForEachUnit([&](uint32_t, uint4& unit) {
      for (const float x : Vector(unit).elements) squares += x * x;
    });
    const float mean = Quotient(SumOverBlock(squares, of_warps), arguments_.k);
    const float factor = Rsqrt(mean + arguments_.norm.epsilon);
    ForEachUnit([&](uint32_t, uint4& unit) {
      unit = Normalized<Format::kType>(unit, factor, (&unit)[RowUnits()]);
    });
  }

  // How often all the bfloat16s can be doubled.
  CUTE_DEVICE int Headroom() const {
    __shared__ uint32_t of_warps[kWarps];
    uint32_t exponents = 0;
    ForEachUnit([&](uint32_t, uint4& unit) {
      for (const uint32_t pair : {unit.x, unit.y, unit.z, unit.w}) {
        exponents = __vmaxu2(exponents, pair & 0x7F807F80);
      }
    });
    exponents = __reduce_max_sync(~0U, max(exponents >> 16, exponents & 0xFFFF));
    if (Lane() == 0) of_warps[Warp()] = exponents;
    __syncthreads();
    return max(254 - static_cast<int>(__reduce_max_sync(~0U, of_warps[Lane() % kWarps]) >> 7), 0);
  }

  const Arguments& arguments_;
};

}  // namespace kernelwire::cuda::hopper::grouped::gemv
