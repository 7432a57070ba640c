#pragma once

#include <cute/config.hpp>

namespace kernelwire::cuda::hopper {

// The grid is [KV heads, splits, tiles]. Thread blocks that differ only in their tile of query rows
// read the same keys at about the same time, so that all but one find them in L2.
CUTE_DEVICE int KvHead() { return blockIdx.x; }
CUTE_DEVICE int Split() { return blockIdx.y; }
CUTE_DEVICE int BlockInGrid() { return (blockIdx.z * gridDim.y + Split()) * gridDim.x + KvHead(); }

}  // namespace kernelwire::cuda::hopper
