#pragma once

// Matrix products of one warpgroup: 64 rows, of which each warp has 16. They are asynchronous:
// results may be read, and operands reused, only after AwaitProducts.

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <type_traits>
#include <utility>

#include "kernels/cuda/attention/hopper/pipeline.cuh"
#include "kernels/cuda/attention/hopper/shared_tile.cuh"

namespace kernelwire::cuda::hopper {

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kProductDepth = 16;

// A thread's share of 64 x kColumns sums. Four neighbouring lanes, a quad, hold two rows that are
// 8 apart. Of every 8 columns, each lane has 2 in each row.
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

  // Keeps the compiler from moving uses of the registers across a fence or a wait.
  CUTE_DEVICE void Pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(values[i]);
  }

  float values[kSize];
};

CUTE_DEVICE int FirstColumn() { return Lane() % 4 * 2; }
// The thread's row in `half`, among its warpgroup's.
CUTE_DEVICE int RowOf(int half) {
  return threadIdx.x % kWarpgroupThreads / 32 * 16 + Lane() / 4 + half * 8;
}

template <typename Element>
CUTE_DEVICE uint32_t PackPair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, cute::half_t>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// A left operand in registers. It is laid out like an accumulator, two elements to a register.
template <typename Element, int kColumns>
struct RegisterTile {
  CUTE_DEVICE void Round(Accumulator<kColumns>& sums) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      pairs[i] = PackPair<Element>(sums[2 * i], sums[2 * i + 1]);
    }
  }

  CUTE_DEVICE void Load(const SharedTile<kWarpgroupRows, kColumns>& tile) {
    const int row = threadIdx.x % kWarpgroupThreads / 32 * 16 + Lane() % 16;
#pragma unroll
    for (int step = 0; step < kColumns / kProductDepth; ++step) {
      const uint4& unit = tile.units[step / 4][row][(step % 4 * 2 + Lane() / 16) ^ (row % 8)];
      uint32_t* to = &pairs[step * 4];
      cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<const cute::uint128_t&>(unit), to[0], to[1],
                                    to[2], to[3]);
    }
  }

  uint32_t pairs[kColumns / 4];
};

namespace wgmma_internal {

using cute::SM90::GMMA::Major;
using cute::SM90::GMMA::ScaleOut;

// Describes the 16-deep slices of a shared tile, whose depth runs along its columns (Major::K) or
// its rows (Major::MN). Addresses and strides count 16-byte units.
template <Major kMajor, typename Tile>
class Slices {
 public:
  CUTE_DEVICE explicit Slices(const Tile& tile)
      : low_(cute::cast_smem_ptr_to_uint(&tile) / 16 + (Tile::kPanelUnits << 16)) {}

  CUTE_DEVICE uint64_t operator[](int step) const {
    constexpr uint32_t kEightRows = 8 * Tile::kUnitsPerRow;
    constexpr uint32_t kSwizzle128 = 1U << 30;
    const uint32_t offset = kMajor == Major::K ? step / 4 * Tile::kPanelUnits + step % 4 * 2
                                               : step * kProductDepth * Tile::kUnitsPerRow;
    return uint64_t{kSwizzle128 | kEightRows} << 32 | (low_ + offset);
  }

 private:
  uint32_t low_;
};

template <int kColumns>
using Shape = cute::Shape<cute::Int<kWarpgroupRows>, cute::Int<kColumns>, cute::Int<kProductDepth>>;

template <typename Element, int kColumns>
using FromShared =
    decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape<kColumns>>());

template <typename Element, int kColumns, Major kMajor>
using FromRegisters =
    decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape<kColumns>, Major::K,
                                              kMajor>());

// CuTe's instructions take each register as an argument of its own.
template <typename Instruction, int kColumns, int... kIndex, typename... Operands>
CUTE_DEVICE void Issue(std::integer_sequence<int, kIndex...>, Accumulator<kColumns>& sums,
                       bool accumulate, Operands... operands) {
  Instruction::fma(operands..., sums[kIndex]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
}

template <typename Instruction, int kColumns, typename... Operands>
CUTE_DEVICE void Issue(Accumulator<kColumns>& sums, bool accumulate, Operands... operands) {
  Issue<Instruction>(std::make_integer_sequence<int, kColumns / 2>(), sums, accumulate,
                     operands...);
}

template <Major kMajor, typename Element, int kColumns, int kDepth, typename Tile>
CUTE_DEVICE void Multiply(Accumulator<kColumns>& sums, bool accumulate,
                          const RegisterTile<Element, kDepth>& a, const Tile& b) {
  const Slices<kMajor, Tile> right(b);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDepth / kProductDepth; ++step) {
    const uint32_t* left = &a.pairs[step * 4];
    Issue<FromRegisters<Element, kColumns, kMajor>>(sums, accumulate || step > 0, left[0], left[1],
                                                    left[2], left[3], right[step]);
  }
  cute::warpgroup_commit_batch();
}

}  // namespace wgmma_internal

// Starts sums = a x b^T.
template <typename Element, int kColumns, int kDepth>
CUTE_DEVICE void MultiplyTransposed(Accumulator<kColumns>& sums,
                                    const SharedTile<kWarpgroupRows, kDepth>& a,
                                    const SharedTile<kColumns, kDepth>& b) {
  using namespace wgmma_internal;
  const Slices<Major::K, SharedTile<kWarpgroupRows, kDepth>> left(a);
  const Slices<Major::K, SharedTile<kColumns, kDepth>> right(b);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDepth / kProductDepth; ++step) {
    Issue<FromShared<Element, kColumns>>(sums, step > 0, left[step], right[step]);
  }
  cute::warpgroup_commit_batch();
}

template <typename Element, int kColumns, int kDepth>
CUTE_DEVICE void MultiplyTransposed(Accumulator<kColumns>& sums,
                                    const RegisterTile<Element, kDepth>& a,
                                    const SharedTile<kColumns, kDepth>& b) {
  wgmma_internal::Multiply<cute::SM90::GMMA::Major::K>(sums, /*accumulate=*/false, a, b);
}

// Starts sums += a x b.
template <typename Element, int kColumns, int kDepth>
CUTE_DEVICE void MultiplyAdd(Accumulator<kColumns>& sums, const RegisterTile<Element, kDepth>& a,
                             const SharedTile<kDepth, kColumns>& b) {
  sums.Pin();
  wgmma_internal::Multiply<cute::SM90::GMMA::Major::MN>(sums, /*accumulate=*/true, a, b);
}

// Waits for the product into `sums`, which all but the latest kLater products are then behind.
template <int kLater, int kColumns>
CUTE_DEVICE void AwaitProduct(Accumulator<kColumns>& sums) {
  cute::warpgroup_wait<kLater>();
  sums.Pin();
}

}  // namespace kernelwire::cuda::hopper
