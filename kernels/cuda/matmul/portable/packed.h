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
inline constexpr std::array<int, 4> kTileRows = {16, 48, 80, 128};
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

// The number of ranges of K that lets the busiest multiprocessor finish first.
constexpr int Splits(int64_t batch, int64_t rows, int64_t columns, int64_t k, int multiprocessors) {
  constexpr int kMaxSplits = 16;
  // What filling a block's pipeline and passing on its sums costs.
  constexpr int64_t kOverheadSteps = 6;
  // A multiprocessor with fewer blocks mostly waits.
  const int64_t least_blocks = rows <= kTileRows.front() ? 3 : 2;
  const auto time = [&](int splits) {
    const int64_t blocks = CeilDiv(batch * Tiles(rows, columns) * splits, multiprocessors);
    return std::max(blocks, least_blocks) * (CeilDiv(k, kStepK * splits) + kOverheadSteps);
  };
  // Short ranges would not repay the second launch.
  const auto most = static_cast<int>(std::clamp<int64_t>(k / (4 * kStepK), 1, kMaxSplits));
  return std::ranges::min(std::views::iota(1, most + 1), {}, time);
}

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
cudaError_t LaunchPackedMatmul(const MatmulArgs& args, int splits, int64_t split_stride,
                               cudaStream_t stream);

}  // namespace kernelwire::cuda
