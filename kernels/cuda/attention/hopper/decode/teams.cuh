#pragma once

#include "kernels/cuda/attention/hopper/decode/config.cuh"

namespace kernelwire::cuda::hopper {

// How the consumer warps share a tile. Its rows take a power of two of them, a team, and the teams
// take the slices of each block of keys in turn.
template <typename Config>
struct Teams {
  CUTE_DEVICE explicit Teams(int rows) {
    size_bits = Config::kWarpgroups ? (Config::kConsumerWarps == 8 ? 3 : 2)
                                    : 32 - __clz((rows - 1) / kRowsPerWarp);
  }

  CUTE_DEVICE int count() const { return Config::kConsumerWarps >> size_bits; }
  CUTE_DEVICE int mine() const { return Config::kWarpgroups ? 0 : Warp() >> size_bits; }

  // This warp's first row in the tile, and this thread's two.
  CUTE_DEVICE int FirstRow() const { return (Warp() & ((1 << size_bits) - 1)) * kRowsPerWarp; }
  CUTE_DEVICE int Row(int half) const { return FirstRow() + half * 8 + Lane() / 4; }

  int size_bits;
};

}  // namespace kernelwire::cuda::hopper
