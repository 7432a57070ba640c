#pragma once

// The consumers leave their accumulators in shared memory, the right way round. The blocks of a
// cluster then share out the rows, and add up each one's parts in order, so results repeat bit for
// bit.

#include <cstdint>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/patch.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/ring.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

// Floats in a row of partial sums. The padding spreads a quad's rows over the banks.
constexpr int PartialStride(int tile_rows) { return Consumers(tile_rows) * kConsumerColumns + 4; }

template <typename Config>
class TileEpilogue {
 public:
  CUTE_DEVICE TileEpilogue(const Arguments& arguments, Shared& shared, Corner tile)
      : arguments_(arguments),
        partials_(reinterpret_cast<float*>(&shared.memory[arguments.epilogue_offset])),
        tile_(tile),
        rows_(min(Config::kRows, static_cast<int>(arguments.linear.rows) - tile.row)) {}

  // Called by every consumer thread of the cluster.
  CUTE_DEVICE void Run(Accumulator<Config::kRows>& accumulators) const {
    const bool is_split = arguments_.tiling.splits > 1;
    // The first patch's loads overlap the barriers, as far as there are registers for them.
    constexpr bool kBeginsFirst = Config::kRows <= 32;
    Patch<Config> patch(arguments_, tile_.column);
    int row = FirstRow();
    if (kBeginsFirst) Begin(row, patch);
    SyncConsumers();  // The memory was the ring's, or the last tile's.
    const Share share(arguments_, OpaqueThread() / kWarpSize);
    if (!share.is_idle) Publish(share, accumulators);
    if (!kBeginsFirst) Begin(row, patch);
    if (is_split && arguments_.ways > 1) FoldWays();
    is_split ? Cluster::SyncShared() : SyncConsumers();
#pragma unroll 1
    while (row < rows_) {
      AddParts(patch);
      patch.Write();
      row += Patch<Config>::kRows * RowStep();
      Begin(row, patch);
    }
    // A block's shared memory must outlive the others' reads of it.
    if (is_split) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

 private:
  static constexpr int kConsumerThreads = Config::kConsumerThreads;
  static constexpr int kPartialStride = PartialStride(Config::kRows);

  CUTE_DEVICE static void SyncConsumers() {
    __syncwarp();
    cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0);
  }

  // A row of partial sums has each way's columns in turn.
  CUTE_DEVICE void Publish(Share share, Accumulator<Config::kRows>& accumulators) const {
    const uint32_t lane = OpaqueThread() % kWarpSize;
    float* const first = partials_ + lane % 4 * 2 * kPartialStride +
                         share.way * arguments_.tiling.columns() + share.first_index + lane / 4;
    float* const columns[] = {first, first + share.distance};
#pragma unroll
    for (int i = 0; i < accumulators.kSize; ++i)
      columns[accumulators.HalfOf(i)][accumulators.ColumnOf(i) * kPartialStride] = accumulators[i];
  }

  // Adds the other ways to the first, since another block's memory is slow to read.
  CUTE_DEVICE void FoldWays() const {
    SyncConsumers();
    const int shift = arguments_.row_shift + 1;
    const int vectors = 1 << shift;  // Of one way, in a row.
#pragma unroll 1
    for (int i = OpaqueThread(); i >> shift < rows_; i += kConsumerThreads) {
      auto* first = reinterpret_cast<float4*>(partials_ + (i >> shift) * kPartialStride) +
                    (i & (vectors - 1));
      float4 sum = *first;
#pragma unroll
      for (int way = 1; way < Config::kConsumers; ++way) {
        const float4 term = way < arguments_.ways ? first[way * vectors] : float4{};
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
      *first = sum;
    }
  }

  // A thread has the same patch of every row that it takes.
  CUTE_DEVICE int PatchNumber() const { return OpaqueThread() & (1 << arguments_.row_shift) - 1; }
  CUTE_DEVICE int FirstRow() const {
    if (PatchNumber() * kPatchColumns >= arguments_.tiling.columns()) return rows_;
    return (OpaqueThread() >> arguments_.row_shift) * arguments_.tiling.splits + blockIdx.x;
  }
  CUTE_DEVICE int RowStep() const {
    return (kConsumerThreads >> arguments_.row_shift) * arguments_.tiling.splits;
  }

  CUTE_DEVICE void Begin(int row, Patch<Config>& patch) const {
    if (row < rows_) patch.Begin(PatchNumber(), tile_.row + row, RowStep(), tile_.row + rows_);
  }

  // A row's parts are the splits, or else the ways.
  CUTE_DEVICE void AddParts(Patch<Config>& patch) const {
    const auto add = [&]<int kMaxParts>(int parts, auto part) {
#pragma unroll
      for (int row = 0; row < Patch<Config>::kRows; ++row) {
        const float* own = partials_ + (patch.row(row) - tile_.row) * kPartialStride;
        float4 terms[2 * kMaxParts];
#pragma unroll
        for (int i = 0; i < 2 * kMaxParts; ++i) {
          terms[i] = i / 2 < parts
                         ? *reinterpret_cast<const float4*>(part(own, i / 2) + patch.index(i % 2))
                         : float4{};
        }
#pragma unroll
        for (int i = 0; i < 2 * kMaxParts; ++i) patch.Add(row, i % 2, terms[i]);
      }
    };
    const auto split = [](const float* own, int i) { return Cluster::Peer(own, i); };
    const auto way = [&](const float* own, int i) { return own + i * arguments_.tiling.columns(); };
    if (arguments_.tiling.splits > 1) {
      add.template operator()<kMaxSplits>(arguments_.tiling.splits, split);
    } else if (arguments_.ways > 1) {
      add.template operator()<Config::kConsumers>(arguments_.ways, way);
    } else {
      add.template operator()<1>(1, way);
    }
  }

  const Arguments& arguments_;
  float* const partials_;
  const Corner tile_;
  const int rows_;
};

}  // namespace kernelwire::cuda::hopper::swap_ab
