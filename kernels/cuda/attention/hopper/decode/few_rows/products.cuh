#pragma once

// The two products with their operands swapped: k x q' gives transposed scores, and v' x p' a
// transposed output. Few query rows waste less as the N of mma.sync than as its M.

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/few_rows/config.cuh"
#include "kernels/cuda/attention/hopper/decode/fragments.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// A lane's share of kLength keys or columns of a tile's query rows. It has one of every 8, in two
// neighbouring rows of each fragment. Those rows are its sides.
template <int kLength, int kFragments>
struct Transposed {
  static constexpr int kCount = kLength / 8;
  static constexpr int kSides = 2 * kFragments;

  CUTE_DEVICE static int Row(int side, int lane = Lane()) {
    return side / 2 * kFragmentRows + lane % 4 * 2 + side % 2;
  }
  CUTE_DEVICE static int Index(int i) { return i * 8 + Lane() / 4; }

  // Calls visit(i, side), with numbers that are constant once it is inlined.
  template <typename Visit>
  CUTE_DEVICE static void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSides * kCount; ++i) visit(i / kSides, i % kSides);
  }

  // Over the lanes that share a row.
  template <typename Combine>
  CUTE_DEVICE static void Reduce(float (&sides)[kSides], Combine combine) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) {
      for (float& value : sides) value = combine(value, __shfl_xor_sync(~0U, value, distance));
    }
  }

  float at[kCount][kSides] = {};
};

template <typename Config>
class Products {
 public:
  using Block = Config::Block;
  // Of row Lane() / 4 of each fragment, in ColumnOrder.
  using Queries = uint32_t[Config::kFragments][Config::kHeadDim / 8];
  using Scores = Transposed<Config::kBlockKeys, Config::kFragments>;
  using Output = Transposed<Config::kHeadDim, Config::kFragments>;

  // A lane's first column of the output, and how far from it the others are. ldmatrix moves FP8 two
  // columns at a time.
  CUTE_DEVICE static int FirstOutputColumn() { return Lane() / 4 * (Config::kFp8 ? 2 : 1); }
  CUTE_DEVICE static int OutputColumn(int i) { return Config::kFp8 ? i / 2 * 16 + i % 2 : i * 8; }

  CUTE_DEVICE static Scores Score(const Block& keys, const Queries& queries) {
    // Two sets of sums halve the chain of products that wait for each other.
    constexpr int kSets = Config::kBlockKeys == 16 && Config::kFragments == 1 ? 2 : 1;
    Scores sets[kSets];
    const uint32_t origin = Opaque(keys.Address(Lane() % 16, Lane() / 16));
    ForEachFragment</*kTransposed=*/false>(origin, [&](int key, int unit, MmaFragment words) {
      const auto add = [&](const MmaFragment& left, int step) {
        Scores& sums = sets[step % kSets];
#pragma unroll
        for (int n = 0; n < Config::kFragments; ++n) {
          MultiplyAdd<Config::kType>(left, queries[n][2 * step], queries[n][2 * step + 1],
                                     sums.at[key / 8] + 2 * n, sums.at[key / 8 + 1] + 2 * n);
        }
      };
      if constexpr (Config::kFp8) {
        const uint32_t* codes = words.words;
#pragma unroll
        for (int i = 0; i < 2; ++i, codes += 2) {
          add({Widen<0>(codes[0]), Widen<0>(codes[1]), Widen<2>(codes[0]), Widen<2>(codes[1])},
              unit + i);
        }
      } else {
        add(words, unit / 2);
      }
    });
    if constexpr (kSets > 1) {
      Scores::ForEach([&](int i, int side) { sets[0].at[i][side] += sets[1].at[i][side]; });
    }
    return sets[0];
  }

  CUTE_DEVICE static void AddOutput(const Block& values, const Scores& probabilities,
                                    Output& output) {
    uint32_t right[Scores::kCount][Config::kFragments];
    Scores::ForEach([&](int i, int side) {
      if (side % 2 != 0) return;
      const float* pair = probabilities.at[i] + side;
      asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
          : "=r"(right[i][side / 2])
          : "r"(EncodePair<Config::kType>(pair[0], pair[1])));
    });
    const uint32_t origin = Opaque(values.Address(Lane() % 8 + Lane() / 16 * 8, Lane() / 8 % 2));
    ForEachFragment</*kTransposed=*/true>(origin, [&](int key, int unit, MmaFragment words) {
      const auto add = [&](const MmaFragment& left, int step) {
#pragma unroll
        for (int n = 0; n < Config::kFragments; ++n) {
          MultiplyAdd<Config::kType>(left, right[key / 8][n], right[key / 8 + 1][n],
                                     output.at[2 * step] + 2 * n, output.at[2 * step + 1] + 2 * n);
        }
      };
      if constexpr (Config::kFp8) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          // A word has two columns of two keys. The tensor cores want each column's together.
          const uint32_t low = __byte_perm(words.words[i], 0, 0x3120);
          const uint32_t high = __byte_perm(words.words[i + 2], 0, 0x3120);
          add({Widen<0>(low), Widen<2>(low), Widen<0>(high), Widen<2>(high)}, unit + i);
        }
      } else {
        add(words, unit / 2);
      }
    });
  }

 private:
  template <int kFirst>
  CUTE_DEVICE static uint32_t Widen(uint32_t codes) {
    return WidenHalfWord<Config::kCacheType, kFirst>(codes);
  }

  // Loads a block in pieces of 16 keys by two units, and calls visit(key, unit, words) for each.
  template <bool kTransposed, typename Visit>
  CUTE_DEVICE static void ForEachFragment(uint32_t origin, Visit visit) {
#pragma unroll
    for (int unit = 0; unit < Config::kRowUnits; unit += 2) {
#pragma unroll
      for (int key = 0; key < Config::kBlockKeys; key += 16) {
        visit(key, unit, LoadMatrices<kTransposed>(Block::Advance(origin, key, unit)));
      }
    }
  }
};

}  // namespace kernelwire::cuda::hopper::few_rows
