#pragma once

// The product of 16-bit rows and quantized weights, on the tensor cores of any GPU.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <ranges>

#include "kernels/common/matmul.h"

namespace kernelwire::cuda {
namespace packed {

inline constexpr int kTileColumns = 128;
inline constexpr std::array<int, 5> kTileRows = {16, 48, 80, 128, 160};
inline constexpr int kStepK = 64;
// Of K, of N and of the tiles.
inline constexpr int64_t kMaxSize = int64_t{1} << 26;

// The lowest tile that takes the rows in as few tiles as the highest does.
constexpr int TileRows(int64_t rows) {
  const int64_t share = CeilDiv(rows, std::max<int64_t>(CeilDiv(rows, kTileRows.back()), 1));
  return *std::ranges::lower_bound(kTileRows, share);
}

constexpr int64_t Tiles(int64_t rows, int64_t columns) {
  return CeilDiv(rows, TileRows(rows)) * CeilDiv(columns, kTileColumns);
}

// A product's sizes, and what its two ways to run take on an H100 or H200. Other GPUs are slower in
// about the same proportions.
struct Product {
  // The packed kernel, with this many ranges of K.
  constexpr double PackedNanoseconds(int splits) const {
    // A multiprocessor with one block mostly waits.
    constexpr double kLeastBlocks = 1.45;
    const int64_t blocks = CeilDiv(batch * Tiles(rows, columns) * splits, multiprocessors);
    // Starting a block and storing its sums take as long as a few steps.
    const int tile_rows = TileRows(rows);
    const double steps = static_cast<double>(CeilDiv(k, kStepK * splits)) + 1 + tile_rows / 64.0;
    // Widening, the scales, and the tensor cores add up, since a warp does one at a time.
    const double step =
        170 + 20 * bits + 3000 / static_cast<double>(std::max<int64_t>(group, 8)) + 3.4 * tile_rows;
    const double product = std::max(static_cast<double>(blocks), kLeastBlocks) * steps * step;
    if (splits == 1 && !has_epilogue) return kLaunchNanoseconds + product;
    return 2 * kLaunchNanoseconds + product + MoveNanoseconds(8.0 * splits * Count(rows, columns));
  }

  // Widening the weights, and cuBLASLt.
  constexpr double WidenedNanoseconds() const {
    constexpr double kOperationsPerNanosecond = 5400;  // Of a multiprocessor.
    const double weights = Count(k, columns);
    const double arithmetic =
        2 * weights * static_cast<double>(rows) / (kOperationsPerNanosecond * multiprocessors);
    return 2.5 * kLaunchNanoseconds + MoveNanoseconds(weights * (bits + 16) / 8) +
           std::max(MoveNanoseconds(2 * weights), arithmetic);
  }

  constexpr int BestSplits() const {
    constexpr int kMaxSplits = 16;
    const auto most = static_cast<int>(std::clamp<int64_t>(k / (2 * kStepK), 1, kMaxSplits));
    return std::ranges::min(std::views::iota(1, most + 1), {},
                            [this](int splits) { return PackedNanoseconds(splits); });
  }

  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t k = 0;
  int64_t group = kMaxSize;  // The K that share a scale.
  int bits = 8;
  bool has_epilogue = false;
  int multiprocessors = 1;

 private:
  static constexpr double kLaunchNanoseconds = 2600;

  constexpr double Count(int64_t height, int64_t width) const {
    return static_cast<double>(batch) * static_cast<double>(height) * static_cast<double>(width);
  }
  constexpr double MoveNanoseconds(double bytes) const {
    constexpr double kBytesPerNanosecond = 27;  // Of a multiprocessor.
    return bytes / (kBytesPerNanosecond * multiprocessors);
  }
};

}  // namespace packed

// Writes a x b to args.output.c, and takes no other part of the output. With several splits, each
// writes the sum over its range of K, `split_stride` elements after the split before.
//
// - a is float16 or bfloat16, without a scale. Its rows start and end on multiples of 16 bytes.
// - b has 4 or 8 bits and is no E8M0. Its rows or its columns start and end likewise.
// - Scales are float32, 16-bit floats, E4M3 or E8M0. Zero points have b's type, which is an
// integer.
//   A block of either is all of K, or else one power of two from 8 on. Both span under 2^31
//   elements.
// - c is float32 or of a's type. Its rows are aligned for pairs, and have room for whole ones.
cudaError_t LaunchPackedMatmul(const MatmulArgs& unfolded, int splits, int64_t split_stride,
                               cudaStream_t stream);

}  // namespace kernelwire::cuda
