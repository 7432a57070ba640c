#pragma once

// A warp's two products of a block of keys: in a 16-bit type, or in float32.
//
// A float32 number is the sum of two TF32 numbers, to within one unit in its last place. So three
// TF32 products give a float32 one: high x high, and the corrections high x low and low x high
// (Ootomo and Yokota, 2022). The tensor cores truncate their sums, so the corrections are summed
// apart, and no sum stays in them for longer than one block.

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/portable/shared_tile.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {

// Adds to `scores` what 16 columns contribute to queries x keys^T.
template <DataType kType, int kQueryRows, int kKeys, int kRowTiles, int kKeyTiles>
__device__ __forceinline__ void AddScores(SharedTile<kQueryRows> queries, SharedTile<kKeys> keys,
                                          int column_tile,
                                          Accumulator<kRowTiles, kKeyTiles>& scores) {
  MmaFragment left[kRowTiles];
#pragma unroll
  for (int i = 0; i < kRowTiles; ++i) left[i] = queries.Left(i, column_tile);
#pragma unroll
  for (int j = 0; j < kKeyTiles; ++j) {
    const MmaFragment right = keys.RightTransposed(j, column_tile);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) MultiplyAdd<kType>(left[i], right, scores, i, j);
  }
}

// For tiles of kPanels, which hold zeros from `columns` on.
template <DataType kType, int kPanels>
struct Products {
  template <typename Queries, typename Keys, typename Scores>
  __device__ __forceinline__ static void Score(Queries queries, Keys keys, int /*columns*/,
                                               Scores& scores) {
#pragma unroll
    for (int k_step = 0; k_step < kPanels * kStepsPerPanel; ++k_step) {
      AddScores<kType>(queries, keys, k_step, scores);
    }
  }

  // Adds the probabilities of `scores` x values to the output.
  template <typename Softmax, int kRowTiles, int kKeyTiles, typename Values, typename Output>
  __device__ __forceinline__ static void AddValues(Softmax& softmax,
                                                   const Accumulator<kRowTiles, kKeyTiles>& scores,
                                                   Values values, int /*columns*/, Output& output) {
#pragma unroll
    for (int k_step = 0; k_step < kKeyTiles; ++k_step) {
      MmaFragment probabilities[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        probabilities[i] = softmax.template TakeProbabilities<kType>(scores, i, k_step);
      }
#pragma unroll
      for (int j = 0; j < kPanels * kStepsPerPanel; ++j) {
        const MmaFragment value = values.Right(k_step, j);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          MultiplyAdd<kType>(probabilities[i], value, output, i, j);
        }
      }
    }
  }
};

// Four float32 numbers, each as two TF32 ones. The tensor cores ignore the last 13 bits of `low`.
struct SplitFragment {
  SplitFragment() = default;
  __device__ __forceinline__ explicit SplitFragment(const MmaFragment& numbers) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = (numbers.words[i] + 0x1000) & ~0x1FFFU;
      low[i] = __float_as_uint(__uint_as_float(numbers.words[i]) - __uint_as_float(high[i]));
    }
  }

  uint32_t high[4];
  uint32_t low[4];
};

// The sums of a 16 x 8 tile of a float32 product.
class CorrectedSums {
 public:
  // Adds left x right, over 8 steps of K. Words `i` and `j` are this lane's part of `right`.
  __device__ __forceinline__ void Add(const SplitFragment& left, const SplitFragment& upper, int i,
                                      const SplitFragment& lower, int j) {
    MultiplyAdd(left.low, upper.high[i], lower.high[j], corrections_);
    MultiplyAdd(left.high, upper.high[i], lower.high[j], leading_);
    MultiplyAdd(left.high, upper.low[i], lower.low[j], corrections_);
  }

  // Of this lane's two rows and two columns. The low part of an infinity is NaN.
  __device__ __forceinline__ float At(int row, int column) const {
    const int i = 2 * row + column;
    return fabsf(leading_[i]) == INFINITY ? leading_[i] : leading_[i] + corrections_[i];
  }

 private:
  __device__ __forceinline__ static void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0,
                                                     uint32_t b1, float (&sums)[4]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }

  float leading_[4] = {};
  float corrections_[4] = {};
};

template <int kPanels>
struct Products<DataType::kFloat32, kPanels> {
  static constexpr int kColumns = kPanelColumns<DataType::kFloat32>;

  // ldmatrix moves pairs of 16 bits, which leaves float32 numbers where the TF32 product wants
  // them.
  template <typename Queries, typename Keys, int kRowTiles, int kKeyTiles>
  __device__ __forceinline__ static void Score(Queries queries, Keys keys, int columns,
                                               Accumulator<kRowTiles, kKeyTiles>& scores) {
    CorrectedSums sums[kRowTiles][2 * kKeyTiles];
#pragma unroll 1
    for (int panel = 0; panel * kColumns < columns; ++panel) {
#pragma unroll
      for (int k_step = 0; k_step < kStepsPerPanel; ++k_step) {
        SplitFragment left[kRowTiles];
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          left[i] = SplitFragment(queries.FromPanel(panel).Left(i, k_step));
        }
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j) {
          const SplitFragment right(keys.FromPanel(panel).RightTransposed(j, k_step));
#pragma unroll
          for (int i = 0; i < kRowTiles; ++i) {
            sums[i][2 * j].Add(left[i], right, 0, right, 1);
            sums[i][2 * j + 1].Add(left[i], right, 2, right, 3);
          }
        }
      }
    }
    scores.ForEach(
        [&](float& score, int r, int c) { score = sums[r / 2][c / 2].At(r % 2, c % 2); });
  }

  // The order of a sum's terms is free, so a lane's two adjacent probabilities stand for the two
  // steps of K that it supplies. It reads 16 bytes of their values, one number for each of four
  // tiles, and so ends up with 8 adjacent columns of each panel of the output.
  template <typename Softmax, int kRowTiles, int kKeyTiles, typename Values, typename Output>
  __device__ __forceinline__ static void AddValues(Softmax& softmax,
                                                   const Accumulator<kRowTiles, kKeyTiles>& scores,
                                                   Values values, int columns, Output& output) {
    SplitFragment probabilities[2 * kKeyTiles][kRowTiles];
#pragma unroll
    for (int tile = 0; tile < 2 * kKeyTiles * kRowTiles; ++tile) {
      const int k_step = tile / kRowTiles;
      const int i = tile % kRowTiles;
      MmaFragment whole;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        whole.words[word] = __float_as_uint(
            softmax.TakeProbability(scores, 2 * i + word % 2, 2 * k_step + word / 2));
      }
      probabilities[k_step][i] = SplitFragment(whole);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (2 * panel >= kPanels && panel * kColumns >= columns) break;
      CorrectedSums sums[kRowTiles][4];
#pragma unroll
      for (int k_step = 0; k_step < 2 * kKeyTiles; ++k_step) {
        const Values keys = values.FromPanel(panel).FromRow(8 * k_step);
        const SplitFragment upper(keys.Chunk(Lane() % 4 * 2, Lane() / 4));
        const SplitFragment lower(keys.Chunk(Lane() % 4 * 2 + 1, Lane() / 4));
#pragma unroll
        for (int tile = 0; tile < 4 * kRowTiles; ++tile) {
          const int j = tile % 4;
          sums[tile / 4][j].Add(probabilities[k_step][tile / 4], upper, j, lower, j);
        }
      }
#pragma unroll
      for (int element = 0; element < 16 * kRowTiles; ++element) {
        const int r = element / 8;
        const int c = element % 8;
        output.at[r][8 * panel + c] += sums[r / 2][c % 4].At(r % 2, c / 4);
      }
    }
  }
};

}  // namespace kernelwire::cuda
