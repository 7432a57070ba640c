#pragma once

// The two products of a slice of keys with mma.sync. A warp's registers are laid out as for wgmma,
// so all that happens between the products is shared.

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/fragments.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper {

// One warp multiplies 16 rows by a slice of a block, which starts at `first_key` in its tile. It
// widens FP8 on the way from shared memory to the tensor cores.
template <typename Config>
class WarpProducts {
  static constexpr DataType kType = Config::kType;
  static constexpr int kHeadDim = Config::kHeadDim;
  static constexpr int kKeys = Config::kSliceKeys;
  using Tile = Config::Ring::Tile;

 public:
  CUTE_DEVICE static void Scores(const RegisterTile<kType, kHeadDim>& queries, const Tile& keys,
                                 int first_key, Accumulator<kKeys>& scores) {
    // Two sets of sums halve the chain of products that wait for each other.
    constexpr int kSets = kKeys == 16 && kHeadDim <= 128 ? 2 : 1;
    Accumulator<kKeys> sets[kSets] = {};
    ForEachMatrixPair</*kTransposed=*/false>(
        keys, first_key, [&](int key, int unit, const uint32_t (&words)[2][2]) {
#pragma unroll
          for (int eighth = 0; eighth < 2; ++eighth) {
            float* const sums = &sets[unit / 2 % kSets][key / 2 + eighth * 4];
            const uint32_t (&units)[2] = words[eighth];
            if constexpr (Config::kFp8) {
              Add(queries, unit, Widen<0>(units[0]), Widen<2>(units[0]), sums);
              Add(queries, unit + 1, Widen<0>(units[1]), Widen<2>(units[1]), sums);
            } else {
              Add(queries, unit / 2, units[0], units[1], sums);
            }
          }
        });
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = kSets == 1 ? sets[0][i] : sets[0][i] + sets[kSets - 1][i];
    }
  }

  CUTE_DEVICE static void AddOutput(const RegisterTile<kType, kKeys>& probabilities,
                                    const Tile& values, int first_key,
                                    Accumulator<kHeadDim>& output) {
    ForEachMatrixPair</*kTransposed=*/true>(
        values, first_key, [&](int key, int first_unit, const uint32_t (&words)[2][2]) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int unit = first_unit + i;
            if constexpr (Config::kFp8) {
              // A word has two columns of two keys. The tensor cores want each column's together.
              const uint32_t low = __byte_perm(words[0][i], 0, 0x3120);
              const uint32_t high = __byte_perm(words[1][i], 0, 0x3120);
              Add(probabilities, key / 16, Widen<0>(low), Widen<0>(high), &output[unit * 8]);
              Add(probabilities, key / 16, Widen<2>(low), Widen<2>(high), &output[unit * 8 + 4]);
            } else {
              Add(probabilities, key / 16, words[0][i], words[1][i], &output[unit * 4]);
            }
          }
        });
  }

 private:
  template <int kFirst>
  CUTE_DEVICE static uint32_t Widen(uint32_t codes) {
    return WidenHalfWord<Config::kCacheType, kFirst>(codes);
  }

  // Adds 16 columns of `left`, times 16 x 8 elements, to four accumulators.
  template <typename Left>
  CUTE_DEVICE static void Add(const Left& left, int step, uint32_t low, uint32_t high,
                              float* sums) {
    const uint32_t* words = &left.words[step * 4];
    MultiplyAdd<kType>({{words[0], words[1], words[2], words[3]}}, low, high, sums, sums + 2);
  }

  // Loads the slice in pieces of 16 keys by two 16-byte units, and calls visit(key, unit, words)
  // for each. words[i][j] is the lane's share of 8 keys from key + 8i on, in unit + j.
  template <bool kTransposed, typename Visit>
  CUTE_DEVICE static void ForEachMatrixPair(const Tile& tile, int first_key, Visit visit) {
    const int row = first_key + Lane() % 8 + Lane() / 16 * 8;
    const uint32_t origin =
        cute::cast_smem_ptr_to_uint(&tile) + row * kPanelBytes + (Lane() / 8 % 2 ^ Lane() % 8) * 16;
#pragma unroll
    for (int unit = 0; unit < Config::kRowBytes / 16; unit += 2) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const uint32_t address = (origin ^ unit % Tile::kPanelRowUnits * 16) + key * kPanelBytes +
                                 unit / Tile::kPanelRowUnits * Tile::kPanelUnits * 16;
        const auto [a, b, c, d] = LoadMatrices<kTransposed>(address).words;
        const uint32_t words[2][2] = {{a, b}, {c, d}};
        visit(key, unit, words);
      }
    }
  }
};

}  // namespace kernelwire::cuda::hopper
