#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/merge.cuh"
#include "kernels/cuda/attention/hopper/decode/products.cuh"
#include "kernels/cuda/attention/hopper/decode/teams.cuh"

namespace kernelwire::cuda::hopper {

// Of partial rows, for each thread of the last split.
inline constexpr int kMostLoadsInFlight = 16;

// Writes one segment's result. The teams merge theirs in shared memory. If the tile is split, each
// split then leaves partial rows in scratch, and the last to finish merges them, unless a second
// kernel does.
template <typename Config>
class DecodeOutput {
 public:
  CUTE_DEVICE DecodeOutput(const DecodeArguments& arguments, const Segment& segment,
                           Config::Shared& shared)
      : arguments_(arguments),
        destination_(arguments, segment),
        rows_(segment.rows),
        teams_(rows_),
        exchange_(shared.exchange) {}

  // Called by all the consumer warps, before the segment's first block.
  CUTE_DEVICE void MarkUnwritten() const {
    if (Warp() != 0 || !LastSplitMerges()) return;
    constexpr uint32_t kRowUnits = sizeof(Row) / sizeof(uint4);
#pragma unroll 1
    for (uint32_t unit = Lane(); unit < rows_ * kRowUnits; unit += kWarpSize) {
      Row* row = destination_.Partials(unit / kRowUnits) + destination_.my_part();
      StoreUnit(reinterpret_cast<uint4*>(row) + unit % kRowUnits,
                uint4{kUnwritten, kUnwritten, kUnwritten, kUnwritten});
    }
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    __syncwarp();
  }

  // Called by all the consumer warps.
  CUTE_DEVICE void Write(const DecodeSoftmax& softmax,
                         Accumulator<Config::kHeadDim>& output) const {
    const uint32_t last = destination_.parts() - 1;
    uint32_t ticket = ~0U;
    if (threadIdx.x == 0 && LastSplitMerges()) ticket = atomicInc(destination_.counter(), last);
    const float2 states[2] = {{softmax.Reference(0), softmax.Sum(0)},
                              {softmax.Reference(1), softmax.Sum(1)}};
    if (teams_.count() == 1) [[unlikely]] {
      if (LastSplitMerges()) Sync();  // The marks come first.
      WriteOwnRow(0, states[0], output);
      WriteOwnRow(1, states[1], output);
    } else {
#pragma unroll 1
      for (int half = 0; half < (rows_ > 8 ? 2 : 1); ++half) {
        Row& mine = exchange_[threadIdx.x / 4];
        Sync();
        half == 0 ? Store(0, states[0], output, mine) : Store(1, states[1], output, mine);
        Sync();
        MergeTeams(half);
      }
    }
    if (!LastSplitMerges() || !SyncAny(ticket == last)) return;
    const int chunks = rows_ * kRowChunks;
    destination_.parts() <= 4
        ? destination_.template Merge<kThreads, 4>(0, chunks)
        : destination_.template Merge<kThreads, kMostLoadsInFlight>(0, chunks);
  }

 private:
  static constexpr int kHeadDim = Config::kHeadDim;
  static constexpr int kThreads = Config::kConsumerThreads;
  static constexpr int kRowChunks = Destination<kHeadDim>::kRowChunks;
  static constexpr int kBarrier = 1;
  using Row = PartialRow<kHeadDim>;
  using Columns = ColumnOrder<Config::kWidensInRegisters>;

  CUTE_DEVICE static void Sync() {
    asm volatile("bar.sync %0, %1;" : : "n"(kBarrier), "n"(kThreads) : "memory");
  }

  CUTE_DEVICE static bool SyncAny(bool mine) {
    uint32_t votes;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.popc.u32 %0, %2, %3, p; }"
                 : "=r"(votes)
                 : "r"(uint32_t{mine}), "n"(kBarrier), "n"(kThreads)
                 : "memory");
    return votes != 0;
  }

  CUTE_DEVICE bool LastSplitMerges() const {
    return destination_.parts() > 1 && arguments_.unmerged == nullptr;
  }

  CUTE_DEVICE static void Store(int half, float2 state, Accumulator<kHeadDim>& output, Row& to) {
    if (Lane() % 4 == 0) to.state = state;
#pragma unroll
    for (int pair = 0; pair < kHeadDim / 8; ++pair) {
      *reinterpret_cast<float2*>(to.output + Columns::Of(pair)) = Columns::Pair(output, half, pair);
    }
  }

  CUTE_DEVICE void WriteOwnRow(int half, float2 state, Accumulator<kHeadDim>& output) const {
    const int row = teams_.Row(half);
    if (row >= rows_) return;
    if (destination_.parts() > 1) {
      return Store(half, state, output, destination_.Partials(row)[destination_.my_part()]);
    }
    const FinalRow to = destination_.Finish(row, state, Lane() % 4 == 0);
#pragma unroll
    for (int pair = 0; pair < kHeadDim / 8; ++pair) {
      const auto [low, high] = Columns::Pair(output, half, pair);
      if (pair * 8 >= arguments_.params.v_head_dim) continue;
      *reinterpret_cast<uint32_t*>(to.data + Columns::Of(pair)) = to.Encode(low, high);
    }
  }

  CUTE_DEVICE void MergeTeams(int half) const {
    const int team_rows = 8 << teams_.size_bits;
    const int column = threadIdx.x % kRowChunks * PartialChunk::kColumns;
#pragma unroll 1
    for (uint32_t i = threadIdx.x / kRowChunks; i < team_rows; i += kThreads / kRowChunks) {
      const int row = i / 8 * kRowsPerWarp + half * 8 + i % 8;
      if (row >= rows_) return;
      PartialChunk parts[Config::kConsumerWarps];
#pragma unroll
      for (int team = 0; team < Config::kConsumerWarps; ++team) {
        if (team < teams_.count()) parts[team].Read(exchange_[team * team_rows + i], column);
      }
      PartialChunk merged;
      merged.Add(parts);
      destination_.Write(row, column, merged);
    }
  }

  const DecodeArguments& arguments_;
  const Destination<kHeadDim> destination_;
  const int rows_;
  const Teams<Config> teams_;
  Row* const exchange_;
};

}  // namespace kernelwire::cuda::hopper
