#pragma once

// A worker warp's own ring of steps in shared memory, which runs on from strip to strip. It fills
// it with cp.async, so it waits for no other warp, and its loads stay in flight while it
// multiplies.
//
// A ring of registers would not do: ptxas gives all its loads one scoreboard, so a wait for the
// oldest step is a wait for all.

#include <cstdint>
#include <cute/arch/copy_sm80.hpp>

#include "kernels/common/fragment.h"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/matmul/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/gemv/factor_ring.cuh"
#include "kernels/cuda/matmul/hopper/gemv/schedule.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper::gemv {

// Eight lanes copy the weights of a pair of columns, and a quad the factors of one of them.
struct LaneColumns {
  CUTE_DEVICE static uint32_t Pair() { return Lane() / 8; }
  CUTE_DEVICE static uint32_t Half() { return Lane() / 4 % 2; }

  const uint8_t* weights[2];
  uint64_t scales;       // The address of the first, in bytes.
  uint64_t zero_points;  // Likewise, but for INT4 in nibbles.
};

// A lane's part of a step.
template <typename Format>
struct LaneStep {
  // One word of each fragment of the quad's column, by chunk.
  uint32_t weights[4 * Format::kLaneChunks][kChunkFragments];
  // Of the lane's own chunk.
  float scales[Format::kChunkEntries];
  uint32_t zero_points[Format::kChunkEntries];
};

// `Source` has `LaneColumns ColumnsOf(strip)`, for the block's strips.
template <typename Format, typename Source>
class Ring {
  static constexpr int kEntries = Format::kChunkEntries;
  static constexpr int kLineBytes = 128;
  static constexpr int kWeightBytes = kStripColumns * Format::kStepBytes;

 public:
  using Scales = FactorRing<kEntries, 1>;
  using ZeroPoints = FactorRing<kEntries, Format::kBits == 4 ? 2 : 1>;

  static_assert(kEarlyStages <= ZeroPoints::kMaxStages);

  static constexpr int StageBytes(bool has_zero_points) {
    return kWeightBytes + (Format::kIsQuantized ? Scales::kStageBytes : 0) +
           (has_zero_points ? ZeroPoints::kStageBytes : 0);
  }

  CUTE_DEVICE Ring(const Plan& plan, const Source& source, uint32_t warp, const Share& share)
      : plan_(plan),
        source_(source),
        next_(share),
        first_stage_(cute::cast_smem_ptr_to_uint(DynamicMemory()) +
                     warp * plan.stages * plan.stage_bytes),
        stage_(first_stage_) {
    // A line's fragments are permuted, so that the eight columns' lie in different banks.
    const auto place = [](uint32_t column, uint32_t fragment) {
      return column * Format::kStepBytes + (fragment ^ column) * kFragmentBytes;
    };
    to_ = place(2 * LaneColumns::Pair(), Lane() % 8 ^ 2);
    from_ = place(Lane() % 8, Lane() / 8);
    asm volatile("" : "+r"(to_), "+r"(from_));  // Or each step would redo them.
  }

  CUTE_DEVICE void Fill() {
    if (next_.steps > 0) Seek(has_zero_points());
#pragma unroll 1
    for (uint32_t stage = 0; stage < plan_.stages; ++stage) {
      CopyWeights();
      Commit(Advance(), /*is_plain=*/false, has_zero_points());
    }
  }

  // Waits for the oldest step and calls use(step), with the load of another under way in its place.
  // Little else than `use` needs a branch, so the two overlap.
  template <bool kHasZeroPoints, typename Use>
  CUTE_DEVICE void Take(Use use) {
    const LaneStep<Format> step = Read<kHasZeroPoints>();
    CopyWeights();
    const Offsets offsets = Advance();
    const bool is_plain = next_.steps > 0 && next_.step < plan_.plain_steps;
    if (Format::kIsQuantized) scales_.CopyPlain(plan_.scales, offsets.scales, ScalesAt(), is_plain);
    if (kHasZeroPoints)
      zero_points_.CopyPlain(plan_.zero_points, offsets.zero_points, ZeroPointsAt(), is_plain);
    use(step);
    Commit(offsets, is_plain, kHasZeroPoints);
  }

  CUTE_DEVICE bool has_zero_points() const {
    return Format::kTakesZeroPoints && plan_.zero_points.type != DataType::kUnset;
  }

 private:
  struct Offsets {
    uint32_t scales;
    uint32_t zero_points;
  };

  template <bool kHasZeroPoints>
  CUTE_DEVICE LaneStep<Format> Read() const {
    cute::cp_async_wait<Format::kLeastStages - 1>();
    __syncwarp();
    LaneStep<Format> step;
    ForEachIndex<4 * Format::kLaneChunks>([&](int chunk) {
      uint32_t* words = step.weights[chunk];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(((stage_ + from_) ^ chunk % 2 * kChunkBytes) + chunk / 2 * kLineBytes)
                   : "memory");
    });
    if constexpr (Format::kIsQuantized) TakeScales(step.scales);
    if (kHasZeroPoints)
      zero_points_.template Take<1>(plan_.zero_points, plan_.stages, ZeroPointsAt(),
                                    step.zero_points);
    __syncwarp();
    return step;
  }

  CUTE_DEVICE Offsets Advance() {
    const uint32_t chunk = 4 * next_.step + Lane() % 4;
    return {scales_.Advance(plan_.scales, chunk), zero_points_.Advance(plan_.zero_points, chunk)};
  }

  // Ends a step's group of copies, and moves on to the next.
  CUTE_DEVICE void Commit(Offsets offsets, bool is_plain, bool has_zero_points) {
    next_.step += Format::kStride;
    if (--next_.steps >= 0 && !is_plain) {
      if (Format::kIsQuantized) scales_.Copy(plan_.scales, offsets.scales, ScalesAt());
      if (has_zero_points)
        zero_points_.Copy(plan_.zero_points, offsets.zero_points, ZeroPointsAt());
      if (next_.steps > 0 && next_.step >= plan_.steps) {
        next_.Carry(plan_);
        Seek(has_zero_points);
      }
    }
    cute::cp_async_fence();
    stage_ += plan_.stage_bytes;
    if (stage_ == first_stage_ + plan_.stages * plan_.stage_bytes) stage_ = first_stage_;
  }

  CUTE_DEVICE uint32_t ScalesAt() const { return stage_ + kWeightBytes; }
  CUTE_DEVICE uint32_t ZeroPointsAt() const { return ScalesAt() + Scales::kStageBytes; }

  CUTE_DEVICE void Seek(bool has_zero_points) {
    const LaneColumns columns = source_.ColumnsOf(next_.strip);
    for (int half = 0; half < 2; ++half) columns_[half] = columns.weights[half];
    if (Format::kIsQuantized) scales_.Seek(columns.scales);
    if (has_zero_points) zero_points_.Seek(columns.zero_points);
  }

  // Past the end of the columns, or of the share, it writes zeros.
  CUTE_DEVICE void CopyWeights() const {
    const uint32_t byte = next_.step * Format::kStepBytes + Lane() % 8 * kFragmentBytes;
    const int left = (next_.steps > 0 ? plan_.column_bytes : 0) - byte;
    ForEachIndex<2>([&](int half) {
      // Both addresses end in an XOR. ptxas 13 would add the uniform stage inside the copy, and
      // then encodes its cache hint wrongly.
      const uint32_t to =
          ((stage_ + to_) ^ (2 + half) * kFragmentBytes) + half * Format::kStepBytes;
      const uint8_t* const from = columns_[half] + byte;
      ForEachIndex<Format::kStepBytes / kLineBytes>([&](int line) {
        asm volatile(
            "{ .reg .pred p; setp.le.s32 p, %2, %3;"
            "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %4; }"
            :
            : "r"(to + line * kLineBytes), "l"(from + line * kLineBytes), "r"(left),
              "r"(line * kLineBytes), "l"(plan_.cache_hint)
            : "memory");
      });
    });
  }

  CUTE_DEVICE void TakeScales(float (&scales)[kEntries]) const {
    using enum DataType;
    constexpr DataType kOtherHalf = Format::kType == kFloat16 ? kBFloat16 : kFloat16;
    // The usual types come first.
    if (TakeAs<Format::kType>(scales) || TakeAs<kFp8E8M0>(scales) || TakeAs<kFloat32>(scales) ||
        TakeAs<kOtherHalf>(scales) || TakeAs<kFp8E4M3>(scales)) {
      return;
    }
    for (float& scale : scales) scale = 1;
  }

  // Returns whether they have that type.
  template <DataType kScaleType>
  CUTE_DEVICE bool TakeAs(float (&scales)[kEntries]) const {
    if (scale_type_ != static_cast<int>(kScaleType)) return false;
    uint32_t codes[kEntries];
    scales_.template Take<BitsOf(kScaleType) / 8>(plan_.scales, plan_.stages, ScalesAt(), codes);
    ForEachIndex<kEntries>([&](int i) {
      scales[i] = __uint_as_float(codes[i]);
      VisitDecoder(kScaleType, [&](auto decode) { scales[i] = decode(codes[i]); });
    });
    return true;
  }

  const Plan& plan_;
  const Source& source_;
  Share next_;  // The steps that are still to be copied.
  const uint8_t* columns_[2] = {};
  const int scale_type_ = Uniform(static_cast<int>(plan_.scales.type));  // Stays in a register.
  Scales scales_;
  ZeroPoints zero_points_;
  const uint32_t first_stage_;
  uint32_t stage_;  // The next to take, and then to refill.
  // This lane's offsets in a stage.
  uint32_t to_;
  uint32_t from_;
};

}  // namespace kernelwire::cuda::hopper::gemv
