#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "kernels/common/grouped_matmul.h"
#include "kernels/cuda/matmul/grouped/grouped.h"

namespace kernelwire::cuda {

// Adjacent sorted pairs of one group.
struct RowTile {
  int32_t group = 0;
  int32_t begin = 0;
  int32_t rows = 0;
};

// The pairs in order of their groups, cut into tiles. The number of tiles is the most that any ids
// could need, so that no launch depends on data. Those left over have no rows.
struct SortedPairs {
  SortedPairs(const GroupedMatmulArgs& args, int tile_rows, int32_t* scratch)
      : tile_rows(tile_rows),
        tile_count(
            static_cast<int>(std::min(args.pairs(), args.count() + args.pairs() / tile_rows))),
        pairs(scratch),
        tiles(reinterpret_cast<RowTile*>(scratch + args.pairs())) {
    static_assert(1 + sizeof(RowTile) / sizeof(int32_t) == kScratchWordsPerPair);
  }

  int tile_rows;
  int tile_count;
  int32_t* pairs;
  RowTile* tiles;
};

// Fills `sorted`. The order of a group's pairs is left to chance, and changes no result.
cudaError_t LaunchSortPairs(const GroupedMatmulArgs& args, const SortedPairs& sorted,
                            cudaStream_t stream);

}  // namespace kernelwire::cuda
