#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/few_rows/config.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// The mailboxes for one share of a KV head's tiles, which has room for those of the groups.
constexpr uint32_t MailboxesFor(uint32_t splits) { return splits + splits / 8; }

// Ends a thread block, by merging the partial rows that its warps have left in shared memory. A
// tile that goes on in the next split is sent to a mailbox, and the split in which it ends receives
// them. So a thread block waits only for those of lower index, which have started before it.
//
// A thread takes one chunk of a row at a time.
template <typename Config>
class Merger {
 public:
  CUTE_DEVICE Merger(const Arguments& arguments, Config::Shared& shared, WarpId id)
      : arguments_(arguments), shared_(shared), id_(id) {}

  CUTE_DEVICE void Run() const {
    __syncthreads();
    const int part = Lane() % (2 * kWarps);
    const Part mine = shared_.parts[part];
    const uint32_t parts = __ballot_sync(~0U, mine.exists) & 0xFFFF;
    const uint32_t leaders = __ballot_sync(~0U, mine.leads) & 0xFFFF;
    const int my_segment = part / 2 * kSegmentSlots + mine.slot;
    const int tiles_up_to_mine = __popc(leaders << (31 - Lane()));
    const int bits = arguments_.share_bits;

    // A tile is dealt to the warps in shares of 32 chunks. The last tile comes first, so that no
    // warp waits for an earlier split before it has served the later ones.
#pragma unroll 1
    for (int index = id_.warp; index < __popc(leaders) << bits; index += kWarps) {
      const int tiles = __popc(leaders) - (index >> bits);
      const int leader = __popc(__ballot_sync(~0U, tiles_up_to_mine < tiles));
      const auto& segment = shared_.segments[__shfl_sync(~0U, my_segment, leader)];
      const int share = index & ((1 << bits) - 1);
      if (share * kWarpSize >= Uniform(segment.rows) * kRowChunks) continue;
      // Lanes past the last row repeat it.
      const uint32_t place = share * kWarpSize + Lane();
      const int row = min(place / kRowChunks, segment.rows - 1U);
      const int column = place % kRowChunks * PartialChunk::kColumns;

      // A tile has the parts from its leader up to the next.
      const uint32_t later = leaders & (~1U << leader);
      PartialChunk chunk =
          MergeWarps(parts & (~0U << leader) & ((later & -later) - 1), row, column);
      const bool goes_on = Uniform(segment.goes_on);
      if (goes_on || Uniform(segment.continues)) {
        Exchange(share, Uniform(segment.first_split), goes_on, chunk);
      }
      if (!goes_on) segment.targets[row].Store(arguments_.params, column, chunk);
      __syncwarp();
    }
  }

 private:
  static constexpr int kRowChunks = Config::kHeadDim / PartialChunk::kColumns;

  // Prepares a chunk for kParts more parts, of which neighbouring lanes have one state each.
  // Returns the weight of the lane's.
  template <int kParts>
  CUTE_DEVICE static float Weigh(float2 state, PartialChunk& chunk) {
    float reference = fmaxf(state.x, chunk.state.x);
#pragma unroll
    for (int distance = 1; distance < kParts; distance *= 2) {
      reference = fmaxf(reference, __shfl_xor_sync(~0U, reference, distance));
    }
    const float weight = DecodeSoftmax::Ratio(state.x, chunk.Rebase(reference));
    float sum = weight * state.y;
#pragma unroll
    for (int distance = 1; distance < kParts; distance *= 2) {
      sum += __shfl_xor_sync(~0U, sum, distance);
    }
    chunk.state.y += sum;
    return weight;
  }

  // `parts` has a bit for each of Shared::parts. They are from consecutive warps.
  CUTE_DEVICE PartialChunk MergeWarps(uint32_t parts, int row, int column) const {
    using Row = Config::Row;
    const int count = __popc(parts);
    const int warp = (__ffs(parts) - 1) / 2 + min(Lane() % kWarps, count - 1);
    const Row& mine = ((parts >> 2 * warp & 1) != 0 ? shared_.first_rows(warp, arguments_.tile_rows)
                                                    : shared_.warps[warp].last_rows)[row];
    auto* const base = reinterpret_cast<const char*>(&shared_);
    const int offset = reinterpret_cast<const char*>(&mine) - base;
    PartialChunk chunk;
    const float weight =
        Weigh<kWarps>(Lane() % kWarps < count ? mine.state : float2{-INFINITY, 0}, chunk);
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if ((i == 2 || i == 4) && i >= count) break;
      auto& theirs = *reinterpret_cast<const Row*>(base + __shfl_sync(~0U, offset, i, kWarps));
      chunk.AddOutput(__shfl_sync(~0U, weight, i, kWarps), theirs.Chunk(column).output);
    }
    return chunk;
  }

  // A tile's splits form groups. The last of each group receives from the others, and the last of
  // all then from the earlier groups. There is a mailbox for each split, and then for each group.
  CUTE_DEVICE void Exchange(int share, uint32_t first_split, bool goes_on,
                            PartialChunk& chunk) const {
    constexpr uint32_t kGroup = Mailbox::kAtOnce;
    const uint32_t splits = arguments_.splits.divisor;
    Mailbox* const of_splits =
        arguments_.mailboxes +
        ((id_.kv_head << arguments_.share_bits) + share) * MailboxesFor(splits);
    Mailbox* const of_groups = of_splits + splits + (first_split + kGroup - 1) / kGroup;
    const uint32_t rank = id_.split - first_split;
    if (goes_on && rank % kGroup != kGroup - 1) return of_splits[id_.split].Send(chunk);

    const int rounds = goes_on || rank < kGroup ? 1 : 2;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      float4 outputs[kGroup];
      const int count = round == 0 ? rank % kGroup : rank / kGroup;
      Mailbox* const first = round == 0 ? of_splits + (id_.split - count) : of_groups;
      const float weight = Weigh<kGroup>(Mailbox::Receive(first, count, outputs), chunk);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        chunk.AddOutput(__shfl_sync(~0U, weight, i, kGroup), outputs[i]);
      }
    }
    if (goes_on) of_groups[rank / kGroup].Send(chunk);
  }

  const Arguments& arguments_;
  Config::Shared& shared_;
  const WarpId id_;
};

}  // namespace kernelwire::cuda::hopper::few_rows
