#pragma once

#include "kernels/cuda/attention/hopper/decode/config.cuh"

namespace kernelwire::cuda::hopper {

// How the consumer warps share a tile. Its rows take a power of two of them, a team, and the teams
// take the slices of each block of keys in turn. Warps with a KV head each are one team.
template <typename Config>
struct Teams {
  CUTE_DEVICE Teams(const DecodeArguments& arguments, int rows) : arguments(arguments) {
    size_bits = Config::kWarpgroups || has_head_per_warp() ? (Config::kConsumerWarps == 8 ? 3 : 2)
                                                           : 32 - __clz((rows - 1) / kRowsPerWarp);
  }

  CUTE_DEVICE bool has_head_per_warp() const {
    return !Config::kWarpgroups && arguments.has_head_per_warp();
  }
  CUTE_DEVICE int count() const { return Config::kConsumerWarps >> size_bits; }
  CUTE_DEVICE int mine() const { return Config::kWarpgroups ? 0 : Warp() >> size_bits; }
  // This warp's, within the head set.
  CUTE_DEVICE int kv_head() const {
    return Config::kWarpgroups ? 0 : Uniform(Warp()) & ((1 << arguments.kv_head_bits) - 1);
  }

  // This warp's first row in the tile, and this thread's two.
  CUTE_DEVICE int FirstRow() const {
    return (Warp() & ((1 << size_bits) - 1)) *
           (has_head_per_warp() ? arguments.group.divisor : kRowsPerWarp);
  }
  CUTE_DEVICE int Row(int half) const {
    const int in_warp = half * 8 + Lane() / 4;
    if (!has_head_per_warp()) return FirstRow() + in_warp;
    int query, head;
    arguments.group(query, head, in_warp);
    return FirstRow() + query * arguments.set_heads.divisor + head;
  }

  const DecodeArguments& arguments;
  int size_bits;
};

}  // namespace kernelwire::cuda::hopper
