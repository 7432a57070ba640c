#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/few_rows/config.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// Of a tile, for each thread that merges it.
inline constexpr int kSplitsInFlight = 16;

// Ends a thread block. It merges the partial rows that its warps have left in shared memory, into o
// or, if other splits have parts of the tile, into scratch. It then merges the splits of the tiles
// for which it drew the last ticket. A thread takes one chunk of a row at a time.
template <typename Config>
class Merger {
 public:
  CUTE_DEVICE Merger(const Arguments& arguments, Config::Shared& shared, WarpId id)
      : arguments_(arguments), shared_(shared), id_(id) {}

  // Called by every warp before Run. Each marks one row in scratch, with 16 lanes for each tile.
  CUTE_DEVICE void MarkUnwritten() const {
    if (arguments_.splits.divisor == 1 || id_.warp >= arguments_.tile_rows) return;
    constexpr uint32_t kUnits = sizeof(Row) / sizeof(uint4);
    const uint32_t lane = OpaqueThread() % kWarpSize;
    const bool opens = lane >= 16;
    auto* const units = reinterpret_cast<uint4*>(Scratch(id_.warp, opens) + id_.split);
#pragma unroll
    for (int first = 0; first < kUnits; first += 16) {
      StoreUnit(units + min(first + lane % 16, kUnits - 1),
                {kUnwritten, kUnwritten, kUnwritten, kUnwritten});
    }
  }

  CUTE_DEVICE void Run() const {
    __syncthreads();
    const int part = Lane() % (2 * kWarps);
    const Part mine = shared_.parts[part];
    const auto vote = [](bool value) { return __ballot_sync(~0U, value) & 0xFFFF; };
    const uint32_t parts = vote(mine.exists);
    const uint32_t leaders = vote(mine.leads);
    const bool is_split = vote(mine.is_split) != 0;
    const int my_segment = part / 2 * kSegmentSlots + mine.slot;

    // The last warp is the least likely to have a chunk. Its fence puts the marks first.
    const bool draws = is_split && id_.warp == kWarps - 1;
    uint32_t tickets_left = 1;
    if (draws) {
      asm volatile("fence.release.gpu;" ::: "memory");
      if (mine.is_split && Lane() == part) tickets_left = DrawTicket(shared_.segments[my_segment]);
    }
    const auto merge_warps = [&](int leader, const WarpSegment& segment, int row, int column) {
      // A tile has the parts from its leader up to the next.
      const uint32_t later = leaders & (~1U << leader);
      const uint32_t of_tile = parts & (~0U << leader) & ((later & -later) - 1);
      const PartialChunk chunk = MergeWarps(of_tile, row, column);
      if (segment.splits == 1) return Finish(segment, row, column, chunk);
      chunk.Write(Scratch(row, !segment.continues)[id_.split], column);
    };
    ForEachChunk(leaders, my_segment, merge_warps);
    if (!is_split) return;

    if (draws) shared_.last_tickets = vote(tickets_left == 0);
    __syncthreads();
    const auto merge_splits = [&](int, const WarpSegment& segment, int row, int column) {
      Finish(segment, row, column, MergeSplits(segment, row, column));
    };
    ForEachChunk(shared_.last_tickets, my_segment, merge_splits);
  }

 private:
  static constexpr int kRowChunks = Config::kHeadDim / PartialChunk::kColumns;
  using Row = Config::Row;

  // A row for each split: of the tile that opens in it, or of the one that it continues.
  CUTE_DEVICE Row* Scratch(int row, bool opens) const {
    const uint32_t rows = (id_.kv_head * arguments_.tile_rows + row) * 2 + opens;
    return reinterpret_cast<Row*>(arguments_.partials) + rows * arguments_.splits.divisor;
  }

  // Returns how many of the tile's splits have yet to draw theirs.
  CUTE_DEVICE uint32_t DrawTicket(const Segment& segment) const {
    const uint32_t last = segment.splits - 1;
    const int tile = segment.first_split * arguments_.kv_heads.divisor + id_.kv_head;
    return last - atomicInc(arguments_.counters + tile, last);
  }

  // Deals the chunks of the tiles that `leaders` has bits for to the threads, and calls
  // visit(leader, segment, row, column) in whole warps. Lanes past the last row repeat it.
  template <typename Visit>
  CUTE_DEVICE void ForEachChunk(uint32_t leaders, int my_segment, Visit visit) const {
    const int bits = arguments_.chunk_bits;
    const int tiles_up_to_mine = __popc(leaders << (31 - Lane()));
#pragma unroll 1
    for (int first = id_.warp * kWarpSize; first < __popc(leaders) << bits; first += kThreads) {
      const int leader = __popc(__ballot_sync(~0U, tiles_up_to_mine <= first >> bits));
      const WarpSegment& segment = shared_.segments[__shfl_sync(~0U, my_segment, leader)];
      const uint32_t chunk = (first & ((1 << bits) - 1)) + Lane();
      visit(leader, segment, min(chunk / kRowChunks, segment.rows - 1U),
            chunk % kRowChunks * PartialChunk::kColumns);
      __syncwarp();
    }
  }

  // Adds kParts parts to a chunk. Neighbouring lanes have the same row, and one part's state each.
  template <int kParts>
  CUTE_DEVICE static void Add(float2 state, const float4 (&outputs)[kParts], PartialChunk& chunk) {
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
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      chunk.AddOutput(__shfl_sync(~0U, weight, i, kParts), outputs[i]);
    }
  }

  // `parts` has a bit for each of Shared::parts.
  CUTE_DEVICE PartialChunk MergeWarps(uint32_t parts, int row, int column) const {
    // Only a tile's last part can be from a warp that went on to another.
    const Row* first_rows = shared_.first_rows((31 - __clz(parts)) / 2, arguments_.tile_rows);
    const auto has_part = [&](int warp) { return (parts >> 2 * warp & 3) != 0; };
    const auto row_of = [&](int warp) -> const Row& {
      return ((parts >> 2 * warp & 1) != 0 ? first_rows : shared_.warps[warp].last_rows)[row];
    };
    const float2 state =
        has_part(Lane() % kWarps) ? row_of(Lane() % kWarps).state : float2{-INFINITY, 0};
    float4 outputs[kWarps] = {};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (has_part(i)) outputs[i] = *reinterpret_cast<const float4*>(row_of(i).output + column);
    }
    PartialChunk chunk;
    Add(state, outputs, chunk);
    return chunk;
  }

  // It waits for rows that are marked unwritten.
  CUTE_DEVICE PartialChunk MergeSplits(const Segment& segment, int row, int column) const {
    const Row* first = Scratch(row, /*opens=*/true) + segment.first_split;
    const Row* rows = Scratch(row, /*opens=*/false) + segment.first_split;
    PartialChunk chunk;
    int splits = Uniform(segment.splits);
#pragma unroll 1
    do {
      const int mine = Lane() % kSplitsInFlight;
      float2 state = {-INFINITY, 0};
      float4 outputs[kSplitsInFlight] = {};
      uint32_t highest;
#pragma unroll 1
      do {
        if (mine < splits) state = LoadRelaxed(&(mine == 0 ? first : rows + mine)->state);
#pragma unroll
        for (int i = 0; i < kSplitsInFlight; ++i) {
          const float* from = (i == 0 ? first : rows + i)->output + column;
          if (i < splits) outputs[i] = LoadRelaxed(reinterpret_cast<const float4*>(from));
        }
        highest = __float_as_uint(state.y);
#pragma unroll
        for (const float4& output : outputs) highest = HighestBits(output, highest);
      } while (__any_sync(~0U, highest == kUnwritten));
      Add(state, outputs, chunk);
      first = rows += kSplitsInFlight;
    } while ((splits -= kSplitsInFlight) > 0);
    return chunk;
  }

  CUTE_DEVICE void Finish(const WarpSegment& segment, int row, int column,
                          const PartialChunk& chunk) const {
    if (column >= arguments_.params.v_head_dim) return;
    segment.targets[row]
        .Finish(arguments_.params, chunk.state, column == 0)
        .Store(column, chunk.output);
  }

  const Arguments& arguments_;
  Config::Shared& shared_;
  const WarpId id_;
};

}  // namespace kernelwire::cuda::hopper::few_rows
