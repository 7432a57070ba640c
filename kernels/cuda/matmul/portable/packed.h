#pragma once

// The product of 16-bit rows and quantized weights, on the tensor cores of any GPU.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/common/matmul.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {
namespace packed {

inline constexpr int kTileColumns = 128;
inline constexpr std::array<int, 5> kTileRows = {16, 48, 80, 128, 160};
inline constexpr int kStepK = 64;
// Of K, of N and of the tiles.
inline constexpr int64_t kMaxSize = int64_t{1} << 26;
inline constexpr int kMaxSplits = 16;

// The lowest tile that takes the rows in as few tiles as one of `highest` rows does.
constexpr int TileRows(int64_t rows, int highest) {
  const int64_t share = CeilDiv(rows, std::max<int64_t>(CeilDiv(rows, highest), 1));
  return *std::ranges::lower_bound(kTileRows, share);
}

struct Tiling {
  int tile_rows = kTileRows.back();  // At most.
  int splits = 1;                    // Of K.
};

// A product's sizes, and what its two ways to run take on an H100 or H200. Other GPUs are slower in
// about the same proportions.
struct Product {
  // Whether the packed kernel needs no second pass. Clusters pay only for few and low tiles.
  constexpr bool IsOneLaunch(Tiling tiling) const {
    const bool suits_cluster = tiling.splits <= most_cluster_blocks &&
                               tiling.tile_rows <= kTileRows[1] &&
                               Blocks(tiling) <= 2 * int64_t{multiprocessors};
    return fits_epilogue && (tiling.splits == 1 || suits_cluster);
  }

  constexpr double PackedNanoseconds(Tiling tiling) const {
    // A multiprocessor with one block mostly waits.
    constexpr double kLeastBlocks = 1.55;
    constexpr double kClusterBlockNanoseconds = 170;
    const auto [tile_rows, splits] = tiling;
    // Clusters leave some multiprocessors out.
    const int usable =
        IsOneLaunch(tiling) && splits > 1 ? multiprocessors * 7 / 8 : multiprocessors;
    const int64_t blocks = CeilDiv(Blocks(tiling), usable);
    // Starting a block and storing its sums take as long as a few steps.
    const double steps = static_cast<double>(CeilDiv(k, kStepK * splits)) + 1 + tile_rows / 48.0;
    // Widening, the scales, and the tensor cores add up, since a warp does one at a time.
    const double step =
        170 + 20 * bits + 3000 / static_cast<double>(std::max<int64_t>(group, 8)) + 3.4 * tile_rows;
    const double product =
        kLaunchNanoseconds + std::max(static_cast<double>(blocks), kLeastBlocks) * steps * step;
    if (IsOneLaunch(tiling)) return product + (splits - 1) * kClusterBlockNanoseconds;
    return product + kLaunchNanoseconds + MoveNanoseconds(8.0 * splits * Count(rows, columns));
  }

  // Widening the weights, and cuBLASLt.
  constexpr double WidenedNanoseconds() const {
    constexpr double kOperationsPerNanosecond = 5400;  // Of a multiprocessor.
    const double weights = Count(k, columns);
    const double arithmetic =
        2 * weights * static_cast<double>(rows) / (kOperationsPerNanosecond * multiprocessors);
    return 3 * kLaunchNanoseconds + MoveNanoseconds(weights * (bits + 16) / 8) +
           std::max(MoveNanoseconds(2 * weights), arithmetic);
  }

  constexpr Tiling BestTiling() const {
    Tiling best;
    for (const int tile_rows : kTileRows) {
      for (int splits = 1; splits <= std::clamp<int64_t>(k / kStepK, 1, kMaxSplits); ++splits) {
        const Tiling tiling = {tile_rows, splits};
        if (PackedNanoseconds(tiling) < PackedNanoseconds(best)) best = tiling;
      }
    }
    return best;
  }

  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t k = 0;
  int64_t group = kMaxSize;  // The K that share a scale.
  int bits = 8;
  bool fits_epilogue = true;  // Whether the packed kernel can apply it, and write c.
  int most_cluster_blocks = 1;
  int multiprocessors = 1;

 private:
  static constexpr double kLaunchNanoseconds = 2600;

  constexpr int64_t Blocks(Tiling tiling) const {
    return batch * CeilDiv(rows, tiling.tile_rows) * CeilDiv(columns, kTileColumns) * tiling.splits;
  }
  constexpr double Count(int64_t height, int64_t width) const {
    return static_cast<double>(batch) * static_cast<double>(height) * static_cast<double>(width);
  }
  constexpr double MoveNanoseconds(double bytes) const {
    constexpr double kBytesPerNanosecond = 27;  // Of a multiprocessor.
    return bytes / (kBytesPerNanosecond * multiprocessors);
  }
};

}  // namespace packed

// With a `split_stride`, each split writes the sum over its range of K so many elements after the
// split before. Without one, the splits are the blocks of a cluster, which needs sm_90.
//
// - a is float16 or bfloat16, without a scale. Its rows start and end on multiples of 16 bytes.
// - b has 4 or 8 bits and is no E8M0. Its rows or its columns start and end likewise.
// - Scales are float32, 16-bit floats, E4M3 or E8M0. Zero points have b's type, which is an
//   integer. A block of either is all of K, or else one power of two from 8 on. Both span under
//   2^31 elements.
// - c is float32 or of a's type, without a scale. Its rows are aligned to 16 bytes, and have room
//   for whole fragments. The same goes for a bias and a residual, which have a's type.
cudaError_t LaunchPackedMatmul(const MatmulArgs& unfolded, packed::Tiling tiling,
                               int64_t split_stride, LaunchSite site);

}  // namespace kernelwire::cuda
