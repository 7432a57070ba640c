#pragma once

// Finishes a tile of the packed kernel. The accumulators go through shared memory, where the blocks
// of a cluster add up each other's splits of K, and a thread gets eight adjacent columns.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/common/matmul.h"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/matmul/portable/packed_panel.cuh"

namespace kernelwire::cuda::packed {

// A bias and a residual have the activations' type.
struct Output {
  void* c;
  const void* bias;
  const void* residual;
  int64_t row_stride;
  bool is_float32;
  Epilogue epilogue;
};

// The padding spreads a quad's rows over the banks.
using SumRow = float[kTileColumns + 4];

// Where a tile lies in c.
struct Tile {
  int64_t corner;
  int first_column;
  int rows;
  int columns;
};

// A lane's lines are two pairs of adjacent columns.
template <typename Config>
__device__ __forceinline__ void PublishSums(const typename Config::Accumulators& sums,
                                            SumRow* rows) {
  ForEachIndex<2 * Config::Accumulators::kColumns>([&](int index) {
    const int i = index / 2;
    const int line = index % 2 * 2;
    float* pair = &rows[Config::Accumulators::Column(i)]
                       [32 * Warp() + Config::Weights::Column(line, Lane() / 4)];
    *reinterpret_cast<float2*>(pair) = {sums.at[line][i], sums.at[line + 1][i]};
  });
}

// The blocks of the cluster take the rows in turn, and add the splits in their order.
template <DataType kType>
__device__ __forceinline__ void FinishTile(const Output& output, const Tile& tile, SumRow* rows) {
  constexpr int kRowThreads = kTileColumns / kFragmentSize;
  constexpr int kRowsAtOnce = kThreads / kRowThreads;
  const int column = threadIdx.x % kRowThreads * kFragmentSize;
  const bool has_column = column < tile.columns;
  const auto load = [&](const void* halves, int64_t index) {
    if (halves == nullptr || !has_column) return uint4{};
    return *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(halves) + index);
  };
  const auto add = [](uint4 pairs, Fragment<float>& x) {
    const auto words = std::bit_cast<std::array<uint32_t, 4>>(pairs);
    ForEachIndex<4>([&](int i) {
      float low = 0;
      float high = 0;
      DecodePair<kType>(words[i], low, high);
      x[2 * i] += low;
      x[2 * i + 1] += high;
    });
  };

  const uint4 bias = load(output.bias, tile.first_column + column);
  Cluster::Sync();
#pragma unroll 1
  for (int row = Cluster::rank() + threadIdx.x / kRowThreads * Cluster::count();
       has_column && row < tile.rows; row += kRowsAtOnce * Cluster::count()) {
    const int64_t index = tile.corner + row * output.row_stride + column;
    const uint4 residual = load(output.residual, index);
    const auto split_of = [&](int block) {
      const auto* quads = Cluster::Peer(reinterpret_cast<float4*>(&rows[row][column]), block);
      return std::bit_cast<Fragment<float>>(std::array{quads[0], quads[1]});
    };
    Fragment<float> x = split_of(0);
#pragma unroll 3
    for (int block = 1; block < Cluster::count(); ++block) {
      const Fragment<float> part = split_of(block);
      ForEachIndex([&](int i) { x[i] += part[i]; });
    }
    add(bias, x);
    Activate(output.epilogue, x);
    add(residual, x);
    if (output.is_float32) {
      auto* quads = reinterpret_cast<float4*>(static_cast<float*>(output.c) + index);
      quads[0] = {x[0], x[1], x[2], x[3]};
      quads[1] = {x[4], x[5], x[6], x[7]};
    } else {
      *reinterpret_cast<uint4*>(static_cast<uint16_t*>(output.c) + index) = {
          EncodePair<kType>(x[0], x[1]), EncodePair<kType>(x[2], x[3]),
          EncodePair<kType>(x[4], x[5]), EncodePair<kType>(x[6], x[7])};
    }
  }
  if (Cluster::count() > 1) Cluster::SyncShared();  // No block may exit while its sums are read.
}

}  // namespace kernelwire::cuda::packed
