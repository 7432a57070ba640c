#pragma once

// A mask in shared memory. A stage of a consumer's ring holds a block of keys of a 16-bit mask. A
// boolean mask fills half of one, and a float32 mask up to two. Each warp has room for kWarpRows
// rows.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "kernels/common/attention/params.h"
#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/schedule.h"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

using MaskPanel = SharedTile<kWarpgroupRows, kPanelBytes>;
constexpr int MaskStageRowBytes(int keys) { return RoundUp(2 * keys, kPanelBytes); }
template <int kKeys>
using MaskStage = MaskPanel[MaskStageRowBytes(kKeys) / kPanelBytes];
inline constexpr int kMaskStages = 2;
using MaskPipeline = Pipeline<kMaskStages>;

// What one TMA instruction brings: the rows of some consumer warps, to the first one's room. Rows
// that they have in common come only once.
struct MaskBox {
  static MaskBox For(const AttentionParams& params) {
    const AttentionTensor& mask = params.mask;
    const int group = params.q_heads / params.kv_heads;
    const bool has_rows = mask.row_stride != 0;
    if (group == 1) return {kWarpgroupWarps, has_rows ? kWarpgroupRows : 1};
    const int sharers = has_rows ? std::gcd(group, kWarpgroupWarps) : kWarpgroupWarps;
    return {mask.head_stride != 0 ? 1 : sharers, has_rows ? kWarpRows : 1};
  }

  int32_t warps;  // Both are powers of two.
  int32_t rows;
};

// A consumer's end of its ring, at the block that has this number among all its blocks.
template <int kKeys>
class MaskReader {
 public:
  CUTE_DEVICE MaskReader(const AttentionTensor& mask, MaskBox box,
                         MaskStage<kKeys> (&stages)[kMaskStages], MaskPipeline& pipeline,
                         uint32_t block)
      : mask_(mask), box_(box), stages_(stages), pipeline_(pipeline), block_(block) {}

  // Only once the masked scores have been used: a barrier does not keep TMA behind ldmatrix.
  CUTE_DEVICE void Release() {
    const bool takes_two = kKeys > StageKeys(sizeof(float)) && mask_.type == DataType::kFloat32;
    auto at = CursorAt(pipeline_, takes_two ? 2 * block_ : block_);
    if (mask_.present()) pipeline_.Release(at);
    if (takes_two) pipeline_.Release(at);
  }

  // Masks the next block's scores, which have yet to be multiplied by a positive `scale`. It may do
  // that too, and leave a scale of 1.
  CUTE_DEVICE void Apply(float& scale, Accumulator<kKeys>& scores) {
    if (mask_.type == DataType::kBool) {
      const auto zero_bytes = [](uint32_t word) { return word - 0x01010101 & ~word & 0x80808080; };
      if (IsNeutral<1>(zero_bytes)) return;
      return ForEachPair<uint16_t>(scores, [&](float& low, float& high, uint32_t keeps) {
        if ((keeps & 0xFF) == 0) low = -INFINITY;
        if (keeps <= 0xFF) high = -INFINITY;
      });
    }
    if (mask_.type == DataType::kFloat32) {
      if (IsNeutral<4>([](uint32_t word) { return word & 0x7FFFFFFF; })) return;
      ForEachPair<float2>(scores, [&](float& low, float& high, float2 terms) {
        low = fmaf(low, scale, terms.x);
        high = fmaf(high, scale, terms.y);
      });
    } else if (IsNeutral<2>([](uint32_t word) { return word & 0x7FFF7FFF; })) {
      return;
    } else if (mask_.type == DataType::kBFloat16) {
      AddHalves<DataType::kBFloat16>(scale, scores);
    } else {
      AddHalves<DataType::kFloat16>(scale, scores);
    }
    scale = 1;
  }

 private:
  static constexpr int StageKeys(int element_bytes) {
    return std::min(+kKeys, MaskStageRowBytes(kKeys) / element_bytes);
  }

  // Whether the mask is one row that changes no score, as a padding mask is in most blocks.
  // changes(word) is 0 for such a word.
  template <int kElementBytes, typename Changes>
  CUTE_DEVICE bool IsNeutral(Changes changes) const {
    if (box_.rows > 1) return false;
    constexpr int kStep = std::min(+kKeys, kPanelBytes / kElementBytes);
    const uint32_t offset = Offset(0, Lane() * sizeof(uint32_t) % (kStep * kElementBytes));
    uint32_t changed = 0;
    ForEachStep<kElementBytes, kStep>(
        [&](MaskPanel& panel, int, int) { changed |= changes(At<uint32_t>(panel, offset, 0)); });
    return __all_sync(~0U, changed == 0);
  }

  // Where a byte of one of this warp's rows is in a panel. It is opaque, or the
  // compiler would keep all the addresses that follow from it in registers between blocks.
  CUTE_DEVICE uint32_t Offset(uint32_t row, uint32_t byte) const {
    const uint32_t warp = Warp() % kWarpgroupWarps;
    row = (warp & -box_.warps) * kWarpRows + (warp * kWarpRows + row & box_.rows - 1);
    uint32_t offset = row * kPanelBytes + (row % 8 * sizeof(uint4) ^ byte);
    asm volatile("" : "+r"(offset));
    return offset;
  }

  // What lies `bytes` further along the row. Under the swizzle, adding them is an XOR.
  template <typename Type>
  CUTE_DEVICE static const Type& At(const MaskPanel& panel, uint32_t offset, uint32_t bytes) {
    const uint32_t address = (cute::cast_smem_ptr_to_uint(&panel) + offset) ^ (bytes & ~0xFU);
    return *static_cast<const Type*>(__cvta_shared_to_generic(address + (bytes & 0xF)));
  }

  // Calls visit(panel, key in the panel, index of the key's first score) for every kStep keys.
  template <int kElementBytes, int kStep, typename Visit>
  CUTE_DEVICE void ForEachStep(Visit visit) const {
    constexpr int kPanelKeys = kPanelBytes / kElementBytes;
    constexpr int kStageKeys = StageKeys(kElementBytes);
    auto at = CursorAt(pipeline_, block_ * (kKeys / kStageKeys));
#pragma unroll
    for (int first = 0; first < kKeys; first += kStageKeys, at.Advance()) {
      pipeline_.Wait(at);
#pragma unroll
      for (int key = 0; key < kStageKeys; key += kStep) {
        visit(stages_[at.stage][key / kPanelKeys], key % kPanelKeys, (first + key) / 2);
      }
    }
  }

  // ldmatrix gives each thread the pairs that it has of the scores.
  template <DataType kType>
  CUTE_DEVICE void AddHalves(float scale, Accumulator<kKeys>& scores) {
    const uint32_t offset = Offset(Lane() % kWarpRows, Lane() / kWarpRows * sizeof(uint4));
    ForEachStep<2, 16>([&](MaskPanel& panel, int key, int first) {
      const auto& unit = At<cute::uint128_t>(panel, offset, 2 * key);
      uint32_t pairs[4];
      cute::SM75_U32x4_LDSM_N::copy(unit, pairs[0], pairs[1], pairs[2], pairs[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float low, high;
        DecodePair<kType>(pairs[i], low, high);
        scores[first + 2 * i] = fmaf(scores[first + 2 * i], scale, low);
        scores[first + 2 * i + 1] = fmaf(scores[first + 2 * i + 1], scale, high);
      }
    });
  }

  // Calls combine(score, next score, their pair of the mask).
  template <typename Pair, typename Combine>
  CUTE_DEVICE void ForEachPair(Accumulator<kKeys>& scores, Combine combine) {
    constexpr int kElementBytes = sizeof(Pair) / 2;
    const uint32_t offsets[2] = {Offset(Lane() / 4, FirstColumn() * kElementBytes),
                                 Offset(Lane() / 4 + 8, FirstColumn() * kElementBytes)};
    ForEachStep<kElementBytes, 8>([&](MaskPanel& panel, int key, int first) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        combine(scores[first + 2 * half], scores[first + 2 * half + 1],
                At<Pair>(panel, offsets[half], key * kElementBytes));
      }
    });
  }

  const AttentionTensor& mask_;
  const MaskBox box_;
  MaskStage<kKeys> (&stages_)[kMaskStages];
  MaskPipeline& pipeline_;
  const uint32_t block_;
};

}  // namespace kernelwire::cuda::hopper
