#pragma once

// Matrix products of one warpgroup: 64 rows, of which each warp has 16. They are asynchronous:
// results may be read, and operands reused, only after AwaitProduct.

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <type_traits>
#include <utility>

#include "base/data_type.h"
#include "kernels/common/half_pair.h"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace kernelwire::cuda::hopper {

inline constexpr int kWarpgroupRows = 64;
// The K of one instruction, in bytes, whatever the type.
inline constexpr int kStepBytes = 32;

// A thread's share of 64 x kColumns accumulators. Four neighbouring lanes, a quad, hold two rows
// that are 8 apart. Of every 8 columns, each lane has 2 in each row.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;

  // Which of the thread's two rows element i is in, and its column counted from FirstColumn().
  CUTE_DEVICE static constexpr int HalfOf(int i) { return i / 2 % 2; }
  CUTE_DEVICE static constexpr int ColumnOf(int i) { return i / 4 * 8 + i % 2; }

  CUTE_DEVICE float& operator[](int i) { return values[i]; }

  CUTE_DEVICE void Clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = 0;
  }

  CUTE_DEVICE void Scale(float upper_row, float lower_row) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= HalfOf(i) == 0 ? upper_row : lower_row;
  }

  // Keeps the compiler from moving uses of the registers across a fence or a wait.
  CUTE_DEVICE void Pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(values[i]);
  }

  float values[kSize];
};

CUTE_DEVICE int FirstColumn() { return Lane() % 4 * 2; }
// The thread's row in `half`, among its warpgroup's.
CUTE_DEVICE int RowOf(int half) { return ThreadInWarpgroup() / 32 * 16 + Lane() / 4 + half * 8; }

// A left operand in registers. Word i is in the thread's row i % 2, where it is the lane's 4 bytes
// of the 16 that start at byte i / 2 * 16.
template <DataType kType, int kColumns>
struct RegisterTile {
  static constexpr int kRowBytes = BytesOf(kType, kColumns);
  static constexpr int kWords = kRowBytes / 8;

  // In FP8 a word has room for two of the accumulator's pairs, which permutes the columns as
  // Fp8KeyAt says. The right operand makes up for it.
  CUTE_DEVICE void Round(Accumulator<kColumns>& accumulators) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (IsHalf(kType)) {
        words[i] = EncodePair<kType>(accumulators[2 * i], accumulators[2 * i + 1]);
      } else {
        const int first = i / 2 * 8 + i % 2 * 2;
        asm("{ .reg .b16 low, high;"
            "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
            "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
            "  mov.b32 %0, {low, high}; }"
            : "=r"(words[i])
            : "f"(accumulators[first]), "f"(accumulators[first + 1]), "f"(accumulators[first + 4]),
              "f"(accumulators[first + 5]));
      }
    }
  }

  CUTE_DEVICE void Load(SharedTile<kWarpgroupRows, kRowBytes>& tile) {
    const int row = ThreadInWarpgroup() / 32 * 16 + Lane() % 16;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const auto& unit = reinterpret_cast<cute::uint128_t&>(tile.At(row, i / 2 + Lane() / 16));
      cute::SM75_U32x4_LDSM_N::copy(unit, words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
  }

  uint32_t words[kWords];
};

using cute::SM90::GMMA::Major;

namespace wgmma_internal {

namespace gmma = cute::SM90::GMMA;

// The wgmma descriptor for one K step of a shared tile. K runs along its rows (Major::K) or down
// its columns (Major::MN, for 16-bit types only). Addresses and strides count 16-byte units.
template <Major kMajor, typename Tile>
CUTE_DEVICE uint64_t Slice(const Tile& tile, int step) {
  constexpr uint32_t kSwizzle128 = 1U << 30;
  constexpr uint32_t kEightRows = 8 * Tile::kPanelRowUnits;
  constexpr int kStepsPerPanel = kPanelBytes / kStepBytes;
  const uint32_t offset =
      kMajor == Major::K ? step / kStepsPerPanel * Tile::kPanelUnits + step % kStepsPerPanel * 2
                         : step * 2 * kEightRows;
  const uint32_t low =
      cute::cast_smem_ptr_to_uint(&tile) / 16 + (offset + (Tile::kPanelUnits << 16));
  return uint64_t{kSwizzle128 | kEightRows} << 32 | low;
}

template <DataType kType, int kColumns, Major kMajor>
struct Instructions {
  using Element = std::conditional_t<
      kType == DataType::kFloat16, cute::half_t,
      std::conditional_t<kType == DataType::kBFloat16, cute::bfloat16_t, cute::float_e4m3_t>>;
  using Shape = cute::Shape<cute::Int<kWarpgroupRows>, cute::Int<kColumns>,
                            cute::Int<kStepBytes / sizeof(Element)>>;
  using FromShared =
      decltype(gmma::ss_op_selector<Element, Element, float, Shape, Major::K, kMajor>());
  using FromRegisters =
      decltype(gmma::rs_op_selector<Element, Element, float, Shape, Major::K, kMajor>());
};

// CuTe's instructions take each register as an argument of its own.
template <typename Instruction, int kColumns, int... kIndex, typename... Operands>
CUTE_DEVICE void Issue(std::integer_sequence<int, kIndex...>, Accumulator<kColumns>& accumulators,
                       bool accumulate, Operands... operands) {
  Instruction::fma(operands..., accumulators[kIndex]...,
                   accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

}  // namespace wgmma_internal

// Starts to add a x b^T (Major::K) or a x b (Major::MN) to the accumulators, or without
// `accumulate` to replace them. `a` is a shared or a register tile, and `b` a shared one.
template <DataType kType, Major kMajor, int kColumns, typename Left, typename Right>
CUTE_DEVICE void StartProduct(Accumulator<kColumns>& accumulators, bool accumulate, const Left& a,
                              const Right& b) {
  using wgmma_internal::Issue;
  using wgmma_internal::Slice;
  using Forms = wgmma_internal::Instructions<kType, kColumns, kMajor>;
  constexpr auto kRegisters = std::make_integer_sequence<int, kColumns / 2>();
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Left::kRowBytes / kStepBytes; ++step) {
    if constexpr (requires { a.words; }) {
      const uint32_t* left = &a.words[step * 4];
      Issue<typename Forms::FromRegisters>(kRegisters, accumulators, accumulate || step > 0,
                                           left[0], left[1], left[2], left[3],
                                           Slice<kMajor>(b, step));
    } else {
      Issue<typename Forms::FromShared>(kRegisters, accumulators, accumulate || step > 0,
                                        Slice<Major::K>(a, step), Slice<kMajor>(b, step));
    }
  }
  cute::warpgroup_commit_batch();
}

// Waits for the product into `accumulators`. The kLater products issued after it may still run.
template <int kLater, int kColumns>
CUTE_DEVICE void AwaitProduct(Accumulator<kColumns>& accumulators) {
  cute::warpgroup_wait<kLater>();
  accumulators.Pin();
}

}  // namespace kernelwire::cuda::hopper
