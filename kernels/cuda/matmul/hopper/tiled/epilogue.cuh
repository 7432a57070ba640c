#pragma once

// What happens to a tile's accumulators before and after the products, in a consumer's registers.

#include <algorithm>
#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/matmul/hopper/tiled/config.cuh"

namespace kernelwire::cuda::hopper::tiled {

using Panel = Accumulator<kPanelColumns>;

// The biases are what the accumulators start from, so that all their loads are in flight at once.
template <DataType kType, typename Accumulators>
CUTE_DEVICE void StartFromBiases(const Arguments& arguments, int tile_column,
                                 Accumulators& accumulators) {
  accumulators.Clear();
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const Half& half = arguments.halves[index];
    if (half.bias == nullptr) continue;
    const int first_column = tile_column + half.first_column + FirstColumn();
    const auto load = [&](int i) -> uint32_t {
      return half.bias[std::min(first_column + Accumulators::ColumnOf(i), arguments.columns - 1)];
    };
    float* const values = &accumulators[index * Accumulators::kSize / 2];
#pragma unroll
    for (int i = 0; i < Accumulators::kSize / 2; i += 4) {
      DecodePair<kType>(load(i) | load(i + 1) << 16, values[i], values[i + 1]);
      values[i + 2] = values[i];
      values[i + 3] = values[i + 1];
    }
  }
}

template <typename Accumulators>
CUTE_DEVICE Panel PanelOf(Accumulators& accumulators, int index) {
  Panel panel;
#pragma unroll
  for (int i = 0; i < Panel::kSize; ++i) panel[i] = accumulators[index * Panel::kSize + i];
  return panel;
}

CUTE_DEVICE void Multiply(Panel& panel, Panel factors) {
#pragma unroll
  for (int i = 0; i < Panel::kSize; ++i) panel[i] *= factors[i];
}

template <DataType kType>
CUTE_DEVICE void Add(Panel& panel, SharedTile<kWarpgroupRows, kPanelBytes>& terms) {
  RegisterTile<kType, kPanelColumns> pairs;
  pairs.Load(terms);
#pragma unroll
  for (int i = 0; i < Panel::kSize; i += 2) {
    float low, high;
    DecodePair<kType>(pairs.words[i / 2], low, high);
    panel[i] += low;
    panel[i + 1] += high;
  }
}

// Rounds a warp's rows of a panel and hands them to TMA, so that no warp waits for another or for
// memory. Successive calls must alternate between two buffers.
template <DataType kType>
CUTE_DEVICE void StorePanel(Panel& panel, StoreBuffer& buffer, const CUtensorMap& c,
                            Coordinate to) {
  RegisterTile<kType, kPanelColumns> pairs;
  pairs.Round(panel);
  if (Lane() == 0) cute::tma_store_wait<1>();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < pairs.kWords; i += 4) {
    const uint32_t* words = &pairs.words[i];
    auto& unit = reinterpret_cast<cute::uint128_t&>(buffer.At(Lane() % 16, i / 2 + Lane() / 16));
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], unit);
  }
  cute::tma_store_fence();
  __syncwarp();
  if (Lane() == 0) buffer.Store(c, to);
}

}  // namespace kernelwire::cuda::hopper::tiled
