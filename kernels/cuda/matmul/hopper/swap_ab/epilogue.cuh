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
        partials_(reinterpret_cast<float*>(&shared.memory[arguments.partials_offset])),
        tile_(tile),
        rows_(min(Config::kRows, static_cast<int>(arguments.linear.rows) - tile.row)) {}

  // Called by every consumer thread of the cluster.
  CUTE_DEVICE void Run(Accumulator<Config::kRows>& accumulators) const {
    const bool is_split = arguments_.tiling.splits > 1;
    Publish<0>(0, accumulators);
    if (is_split && arguments_.ways > 1) FoldWays();
#pragma unroll 1
    for (int top = 0;;) {
      is_split ? Cluster::SyncShared() : SyncConsumers();
      Finish(top);
      top += arguments_.chunk_rows;
      if (!kHasChunks || top >= rows_) break;
      Publish<1>(top, accumulators);
    }
    // A block's shared memory must outlive the others' reads of it.
    if (is_split) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

 private:
  static constexpr bool kHasChunks = Config::kRows > 128;
  static constexpr int kConsumerThreads = Config::kConsumerThreads;
  static constexpr int kPartialStride = PartialStride(Config::kRows);

  CUTE_DEVICE static void SyncConsumers() {
    cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0);
  }

  // A row of partial sums has each consumer's columns in turn, and so each way's.
  // The chunks before kFirst are done, which frees their registers.
  template <int kFirst>
  CUTE_DEVICE void Publish(int top, Accumulator<Config::kRows>& accumulators) const {
    SyncConsumers();  // The memory was the ring's, or the last chunk's.
    const uint32_t thread = OpaqueThread();
    float* first = partials_ + (static_cast<int>(thread % 4 * 2) - top) * kPartialStride +
                   thread / kWarpSize * kWarpColumns + thread % kWarpSize / 4;
    constexpr int kChunkSize = std::min(Config::kRows, int{kChunkRows}) / 2;
#pragma unroll
    for (int begin = kFirst * kChunkSize; begin < accumulators.kSize; begin += kChunkSize) {
      if (kHasChunks && static_cast<uint32_t>(2 * begin - top) >= arguments_.chunk_rows) continue;
#pragma unroll
      for (int i = begin; i < begin + kChunkSize; ++i) {
        first[accumulators.ColumnOf(i) * kPartialStride + 8 * accumulators.HalfOf(i)] =
            accumulators[i];
      }
    }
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
  CUTE_DEVICE void Finish(int top) const {
    const uint32_t thread = OpaqueThread();
    const int slot = thread >> arguments_.row_shift;
    int in_row = thread - (slot << arguments_.row_shift);
    if (in_row * kPatchColumns >= arguments_.tiling.columns()) return;
    const int splits = arguments_.tiling.splits;
    const int first_row = tile_.row + top;
    const int end = first_row + min(arguments_.chunk_rows, rows_ - top);
    const int step = (kConsumerThreads >> arguments_.row_shift) * splits;
#pragma unroll 1
    for (int row = first_row + slot * splits + blockIdx.x; row < end;
         row += Patch<Config>::kRows * step) {
      asm volatile("" : "+r"(in_row));  // Or every table's addresses would stay in registers.
      Patch<Config> patch(arguments_, tile_.column, in_row);
      patch.Begin(row, step, end);
      AddParts(first_row, patch);
      patch.Write();
    }
  }

  // A row's parts are the splits, or else the ways.
  CUTE_DEVICE void AddParts(int first_row, Patch<Config>& patch) const {
    const auto add = [&]<int kMaxParts>(int parts, auto part) {
#pragma unroll
      for (int row = 0; row < Patch<Config>::kRows; ++row) {
        const float* own = partials_ + (patch.row(row) - first_row) * kPartialStride;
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
