#pragma once

// A warp's own ring of steps in shared memory, which runs on from strip to strip. Eight lanes copy
// a column's step. In odd columns its two halves change places, which avoids bank conflicts.
//
// A ring of registers would not do: ptxas gives all its loads one scoreboard, so a wait for the
// oldest step is a wait for all. Scales go through the ring too, since a plain load of one would
// queue behind the copies, and take as long as they do.

#include <cstdint>
#include <cute/arch/copy_sm80.hpp>

#include "kernels/cuda/matmul/grouped/hopper/gemv/config.cuh"

namespace kernelwire::cuda::hopper::grouped::gemv {

// 16 bytes of a column, which lie within one block of scales. The codes of its factors start at the
// lowest bit, and others may follow.
struct Fragment {
  uint4 weights;
  uint32_t scale;
  uint32_t zero_point;
};

// One table's share of the ring. A lane copies the whole word that holds a fragment's code, and
// keeps the code's place in it in a queue of bits. An offset counts kOffsetBits.
template <int kOffsetBits, int kStages>
class FactorRing {
  static constexpr int kPlaceBits = kOffsetBits == 4 ? 3 : 2;
  static constexpr uint32_t kHalfBytes = kWarpSize * sizeof(uint32_t);
  static_assert(2 * kStages * kPlaceBits <= 32);

 public:
  static constexpr int kStepBytes = 2 * kHalfBytes;

  CUTE_DEVICE void Seek(const FactorTable& table, uint32_t expert, uint32_t column) {
    const auto misalignment = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(table.data) % 4);
    start_ = table.StartOf(expert, column) + misalignment * (8 / kOffsetBits);
  }

  // `to` is this lane's first word in the stage. A word that is not `wanted` becomes 0.
  CUTE_DEVICE void Copy(const FactorTable& table, uint32_t block, bool wanted, int half,
                        uint32_t to) {
    const uint32_t offset = start_ + block * table.block_stride;
    const auto* words =
        reinterpret_cast<const uint32_t*>(reinterpret_cast<uintptr_t>(table.data) & ~3UL);
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], 4, "
        "p; }"
        :
        : "r"(to + half * kHalfBytes), "l"(words + (offset >> kPlaceBits)), "r"(uint32_t{wanted})
        : "memory");
    places_ = __funnelshift_r(places_, offset, kPlaceBits);
  }

  // Of the stage that was copied kStages ago.
  CUTE_DEVICE uint32_t Take(int half, uint32_t from) const {
    const uint32_t place =
        places_ >> (32 - (2 * kStages - half) * kPlaceBits) & (1 << kPlaceBits) - 1;
    uint32_t word;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(from + half * kHalfBytes) : "memory");
    return word >> place * kOffsetBits;
  }

 private:
  uint32_t start_ = 0;
  uint32_t places_ = 0;
};

template <typename Format>
class Ring {
  static constexpr int kStages = Format::kStages;
  using Scales = FactorRing<8, kStages>;
  using ZeroPoints = FactorRing<Format::kBits == 4 ? 4 : 8, kStages>;

  static constexpr uint32_t kColumnBytes = kStepFragments * sizeof(uint4);
  static constexpr uint32_t kWeightBytes = kStripColumns * kColumnBytes;
  static constexpr uint32_t kStepBytes = kWeightBytes +
                                         (Format::kIsQuantized ? Scales::kStepBytes : 0) +
                                         (Format::kIsInteger ? ZeroPoints::kStepBytes : 0);
  static constexpr uint32_t kStageBytes = kWarps * kStepBytes;

 public:
  static constexpr int kBytes = kStages * kStageBytes;

  CUTE_DEVICE Ring(const Arguments& arguments, const Share& share, const Shared& shared)
      : arguments_(arguments),
        shared_(shared),
        strip_(share.strip),
        step_(share.step),
        left_(share.steps) {
    const uint32_t first = cute::cast_smem_ptr_to_uint(DynamicMemory()) + Warp() * kStepBytes;
    const auto place = [&](int column, int fragment) {
      return first + column * kColumnBytes + (fragment ^ column % 2 * 4) * uint32_t{sizeof(uint4)};
    };
    to_ = place(Lane() / kStepFragments, Lane() % kStepFragments);
    from_ = place(Lane() / 4, Lane() % 4);
    factors_ = first + kWeightBytes + Lane() * sizeof(uint32_t);
    asm volatile("" : "+r"(to_), "+r"(from_), "+r"(factors_));  // Or each step would redo them.
  }

  // Once the experts are chosen. It commits a group of copies for each stage.
  CUTE_DEVICE void Fill() {
    if (left_ > 0) Seek();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) Refill();
  }

  // The lane's two fragments of the next step.
  CUTE_DEVICE void Take(Fragment (&fragments)[2]) const {
    cute::cp_async_wait<kStages - 1>();
    __syncwarp();
    ForEachIndex<2>([&](int half) {
      Fragment& fragment = fragments[half];
      fragment = {.weights = LoadShared((from_ ^ half * kColumnBytes / 2) + stage_)};
      if (Format::kIsQuantized) fragment.scale = scales_.Take(half, factors_ + stage_);
      if (HasZeroPoints()) fragment.zero_point = zero_points_.Take(half, ZeroPointsAt());
    });
    __syncwarp();
  }

  // The stage that was just taken. Past the end of K, or of the share, it gets zeros.
  CUTE_DEVICE void Refill() {
    const uint32_t first = step_ * kStepFragments;
    const int wanted = left_ > 0 ? arguments_.fragments - first : 0;
    ForEachIndex<2>([&](int half) {
      const int own = Lane() % kStepFragments;
      asm volatile(
          "{ .reg .pred p; setp.ge.s32 p, %2, %3;"
          "  cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }"
          :
          : "r"(to_ + stage_ + half * kWeightBytes / 2), "l"(columns_[half] + first), "r"(own),
            "r"(wanted)
          : "memory");
    });
    if constexpr (Format::kIsQuantized) {
      ForEachIndex<2>([&](int half) {
        const int own = Lane() % 4 + 4 * half;
        const auto copy = [&](auto& ring, const FactorTable& table, uint32_t to) {
          const uint32_t group = (first + own) * 4 / Format::kBits;
          ring.Copy(table, Format::kIsMx ? first + own : table.BlockOf(group), own < wanted, half,
                    to);
        };
        if (Format::kBits == 4 || arguments_.scales.data != nullptr) {
          copy(scales_, arguments_.scales, factors_ + stage_);
        }
        if (HasZeroPoints()) copy(zero_points_, arguments_.zero_points, ZeroPointsAt());
      });
    }
    cute::cp_async_fence();
    stage_ = stage_ == kBytes - kStageBytes ? 0 : stage_ + kStageBytes;
    if (--left_ > 0 && ++step_ == arguments_.steps) {
      step_ = 0;
      ++strip_;
      Seek();
    }
  }

 private:
  CUTE_DEVICE bool HasZeroPoints() const {
    return Format::kIsInteger && arguments_.zero_points.data != nullptr;
  }
  CUTE_DEVICE uint32_t ZeroPointsAt() const { return factors_ + stage_ + Scales::kStepBytes; }

  CUTE_DEVICE void Seek() {
    const Strip strip = shared_.strips[strip_];
    const uint32_t expert = shared_.choices[strip.slot].expert;
    const uint32_t column = strip.column + Lane() / kStepFragments;
    columns_[0] = arguments_.b + expert * arguments_.expert_stride +
                  column * arguments_.column_stride + Lane() % kStepFragments;
    columns_[1] = columns_[0] + kStripColumns / 2 * arguments_.column_stride;
    asm volatile("" : "+l"(columns_[0]), "+l"(columns_[1]));
    if (Format::kIsQuantized) scales_.Seek(arguments_.scales, expert, strip.column + Lane() / 4);
    if (HasZeroPoints())
      zero_points_.Seek(arguments_.zero_points, expert, strip.column + Lane() / 4);
  }

  const Arguments& arguments_;
  const Shared& shared_;
  // The next step to copy, and how many are left.
  int strip_;
  int step_;
  int left_;
  const uint4* columns_[2] = {arguments_.b, arguments_.b};
  Scales scales_;
  ZeroPoints zero_points_;
  uint32_t stage_ = 0;  // In bytes. The next to take, and then to refill.
  // This lane's addresses in the first stage.
  uint32_t to_;
  uint32_t from_;
  uint32_t factors_;
};

}  // namespace kernelwire::cuda::hopper::grouped::gemv
