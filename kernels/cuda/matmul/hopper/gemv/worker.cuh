#pragma once

// A worker warp's main loop. Weights widen exactly, and scales multiply float32 sums.
//
// One row leaves mma.sync's eight columns free. Each gets the activations for two fragments, so
// that two loads serve a whole step. Chunk c then has MMAs of its own, with its first two fragments
// in the upper rows and the others in the lower. Of their results only those in columns 2c and
// 2c + 1 mean anything, and they fall to lane c of each quad, which has that chunk's scales.

#include <cstdint>

#include "kernels/common/fragment.h"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/matmul/hopper/gemv/activations.cuh"
#include "kernels/cuda/matmul/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/gemv/ring.cuh"
#include "kernels/cuda/matmul/hopper/gemv/schedule.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper::gemv {

template <typename Format>
struct Shared {
  PartialSums<Format> sums;
  Activations<Format>::Shared activations;
};

// Beside what a Ring needs, `Source` has `RowOf(strip)`.
template <typename Format, typename Source>
class Worker {
  static constexpr DataType kType = Format::kType;
  static constexpr int kEntries = Format::kChunkEntries;
  using Widener = Format::Widener;
  static constexpr int kPairs = Widener::kPairs;
  // The activations that meet a word of weights.
  struct alignas(4 * kPairs) Pairs {
    uint32_t at[kPairs];
  };
  static constexpr int kStepWords = Format::kStepBytes / 4;

 public:
  CUTE_DEVICE Worker(const Plan& plan, const Source& source, Shared<Format>& shared)
      : plan_(plan),
        source_(source),
        shared_(shared),
        warp_(Uniform(Warp())),
        share_(Schedule(plan).ShareOf<Format>(plan, warp_)),
        ring_(plan, source, warp_, share_) {}

  // Starts to load, once the source knows its columns.
  CUTE_DEVICE void Start() { ring_.Fill(); }

  // After SetUp. It arrives at Summed.
  CUTE_DEVICE void Run() {
    const Activations<Format> activations(plan_, shared_.activations);
    const float factor = activations.Prepare();
    const Pairs* const rows =
        reinterpret_cast<const Pairs*>(activations.vectors()) + Lane() / 4 * 8 + Lane() % 4;
    ring_.has_zero_points() ? Loop<Format::kTakesZeroPoints>(rows, factor)
                            : Loop<false>(rows, factor);
    Summed::Arrive();
  }

 private:
  template <bool kHasZeroPoints>
  CUTE_DEVICE void Loop(const Pairs* rows, float factor) {
#pragma unroll 1
    for (Share at = share_; at.steps > 0; at.Carry(plan_)) {
      constexpr int kStride = Format::kStride;
      const Pairs* row = rows + (source_.RowOf(at.strip) * plan_.steps + at.step) * kStepWords;
      const uint32_t part = at.strip * kStride + (kStride == 1 ? warp_ : at.step);
      int steps = min(at.steps, static_cast<int>((plan_.steps - at.step + kStride - 1) / kStride));
      at.steps -= steps;
      at.step += steps * kStride;
      float sums[2] = {};
#pragma unroll 1
      do {
        ring_.template Take<kHasZeroPoints>(
            [&](const LaneStep<Format>& taken) { Add<kHasZeroPoints>(taken, row, sums); });
        row += kStride * kStepWords;
      } while (--steps > 0);
      reinterpret_cast<float*>(shared_.sums[part])[Lane() / 4] =
          QuadSum(sums[0] + sums[1]) * factor;
    }
  }

  template <bool kHasZeroPoints>
  CUTE_DEVICE static void Add(const LaneStep<Format>& step, const Pairs* row, float (&sums)[2]) {
    constexpr int kProducts = kEntries == kChunkFragments ? 2 : 1;  // Of two fragments.
    uint32_t zeros[kEntries] = {};
    if constexpr (kHasZeroPoints)
      ForEachIndex<kEntries>([&](int i) { zeros[i] = WidenZeroPoint(step.zero_points[i]); });

    ForEachIndex<Format::kLaneChunks>([&](int part) {
      const Pairs both[] = {row[part * kChunkBytes], row[part * kChunkBytes + 4]};
      const auto right = [&](int pair) { return both[pair / kPairs].at[pair % kPairs]; };
      ForEachIndex<4>([&](int chunk) {
        uint32_t pairs[kChunkFragments * kPairs];
        uint32_t zero = 0;
        ForEachIndex<kChunkFragments>([&](int i) {
          if (kHasZeroPoints && i * kEntries % kChunkFragments == 0)
            zero = __shfl_sync(~0U, zeros[EntryOf(i)], chunk, 4);
          Widen<kHasZeroPoints>(step.weights[4 * part + chunk][i], zero, pairs + i * kPairs);
        });
        const uint32_t* const upper = pairs;
        const uint32_t* const lower = pairs + 2 * kPairs;
        float products[kProducts][2][2] = {};
        ForEachIndex<kPairs>([&](int i) {
          auto& to = products[i * kProducts / kPairs];
          MultiplyAdd<kType>({upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]},
                             right(2 * i), right(2 * i + 1), to[0], to[1]);
        });
        ForEachIndex<2 * kProducts>([&](int i) {
          const int half = i % 2;
          const float scale = Format::kIsQuantized ? step.scales[EntryOf(2 * half + i / 2)] : 1;
          asm("{ .reg .pred p; setp.eq.s32 p, %3, %4; @p fma.rn.f32 %0, %1, %2, %0; }"
              : "+f"(sums[half])
              : "f"(products[i / 2][half][half]), "f"(scale), "r"(Lane() % 4), "r"(chunk));
        });
      });
    });
  }

  CUTE_DEVICE static constexpr int EntryOf(int fragment) {
    return fragment * kEntries / kChunkFragments;
  }

  // To a pair of equal numbers.
  CUTE_DEVICE static uint32_t WidenZeroPoint(uint32_t code) {
    const uint32_t codes = __byte_perm(code, 0, 0);
    if constexpr (Format::kBits == 4) {
      return WidenNibbles<Format::kWeightType, kType>(codes, 0, OffsetInt4<kType>(0));
    } else {
      return Widener::FromInt8(codes);
    }
  }

  template <bool kHasZeroPoint>
  CUTE_DEVICE static void Widen(uint32_t word, uint32_t zero, uint32_t* pairs) {
    if constexpr (Format::kIsTiny) {
      ForEachIndex<kPairs>([&](int i) { pairs[i] = TinyBFloat16Pair(word, i); });
    } else if constexpr (kHasZeroPoint && Format::kBits == 4) {
      Widener(zero).Widen(word, pairs);
    } else {
      Widener().Widen(word, pairs);
      if (kHasZeroPoint)
        ForEachIndex<kPairs>([&](int i) { pairs[i] = SubtractPairs<kType>(pairs[i], zero); });
    }
  }

  const Plan& plan_;
  const Source& source_;
  Shared<Format>& shared_;
  const uint32_t warp_;
  const Share share_;
  Ring<Format, Source> ring_;
};

}  // namespace kernelwire::cuda::hopper::gemv
