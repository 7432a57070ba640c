#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/arguments.cuh"
#include "kernels/cuda/attention/hopper/decode/copy.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/mailbox.cuh"
#include "kernels/cuda/attention/hopper/decode/row_target.cuh"
#include "kernels/cuda/attention/hopper/prefill/unchecked_sequences.h"

namespace kernelwire::cuda::hopper::few_rows {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
// The N of mma.sync. A tile of query rows is one or two such fragments.
inline constexpr int kFragmentRows = 8;
// In shared memory, for a warp's segments: one for its first, and two that the others take in turn.
inline constexpr int kSegmentSlots = 3;
// Rows of a cache are aligned to so many elements.
inline constexpr int kVectorElements = 8;

// The keys or the values. Strides are in vectors, so that a row's offset takes one register.
struct Cache {
  const char* data;
  uint32_t outer_stride;
  uint32_t row_stride;
  uint32_t head_stride;
  int32_t row_bytes;
};

// The grid has a thread block for each split and KV head, and then a few that check the indices.
struct Arguments : DecodeArguments {
  UncheckedSequences sequences;
  Cache keys;
  Cache values;
  uint32_t outer_size;  // The pages, or the batch.
  cutlass::FastDivmod kv_heads;
  cutlass::FastDivmod head_warps;  // The warps of all a KV head's splits.
  Mailbox* mailboxes;              // [KV head, share, split]
  int32_t share_bits;              // Log2 of the warps that merge a tile.
  int32_t prefetched_blocks;       // Of each warp.
};

struct WarpId {
  int kv_head;
  int split;
  int warp;
};

// A segment of one warp. Its first_split and goes_on are known only if it leads.
struct alignas(16) WarpSegment : Segment {
  int32_t tile_begin;  // The blocks of its tile, among the KV head's.
  int32_t tile_end;
  bool continues;  // Whether the warp before has a part of the tile.
  bool leads;      // Whether it is the thread block's first part of the tile.
  bool goes_on;    // Whether the next split has a part of the tile.
};

// Describes partial rows that a warp leaves to its thread block.
struct alignas(4) Part {
  uint8_t slot;  // Of their segment.
  bool exists;
  bool leads;
};

template <DataType kCacheElementType, int kHeadDimension, int kTileRows>
struct Config {
  static constexpr DataType kCacheType = kCacheElementType;
  static constexpr bool kFp8 = IsOcpFp8(kCacheType);
  // Of the products. One instruction widens FP8 to float16, but not to bfloat16.
  static constexpr DataType kType = kFp8 ? DataType::kFloat16 : kCacheType;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kRows = kTileRows;
  static constexpr int kFragments = kRows / kFragmentRows;
  static constexpr int kRowUnits = BytesOf(kCacheType, kHeadDim) / kUnitBytes;
  static constexpr int kBlockKeys = kRowUnits > 8 ? 16 : 32;
  // With half of an SM's registers, it can start while the previous kernel runs.
  static constexpr int kBlocksPerMultiprocessor = kFragments == 1 && kHeadDim <= 128 ? 2 : 1;

  // A block of keys or of values, in panels of up to 128 bytes of each row. The units of a row are
  // swizzled, so that the same one of 8 rows is in different banks.
  struct alignas(kPanelBytes) Block {
    static constexpr int kPanelUnits = std::min(kRowUnits, kPanelBytes / kUnitBytes);

    CUTE_DEVICE uint32_t Address(uint32_t row, uint32_t unit) const {
      return cute::cast_smem_ptr_to_uint(units) +
             (row * kPanelUnits + (unit ^ row * kPanelUnits / 8 % kPanelUnits)) * kUnitBytes;
    }

    // Moves an address on by constants, so that it costs at most an XOR. `rows` is a multiple of 4,
    // and neither number shares a bit with the address's own.
    CUTE_DEVICE static uint32_t Advance(uint32_t address, int rows, int units) {
      return (address ^ (units ^ rows * kPanelUnits / 8) % kPanelUnits * kUnitBytes) +
             (units / kPanelUnits * kBlockKeys + rows) * kPanelUnits * kUnitBytes;
    }

    uint4 units[kBlockKeys * kRowUnits];
  };

  using Row = PartialRow<kHeadDim>;

  struct Slot : WarpSegment {
    alignas(16) KeyRange visible[kRows];
    RowTarget targets[kRows];  // If it leads.
  };

  // The rows of the warps' first segments follow it, if a warp can have more than one.
  struct Shared {
    CUTE_DEVICE Row* first_rows(int warp, int tile_rows) {
      return reinterpret_cast<Row*>(this + 1) + warp * tile_rows;
    }

    union {
      struct {
        Block keys;
        Block values;
      } blocks;
      Row last_rows[kRows];  // Of its last segment.
    } warps[kWarps];
    Slot segments[kWarps * kSegmentSlots];
    Part parts[2 * kWarps];  // Each warp's first_rows and last_rows.
    int32_t totals[kWarps];
  };
};

}  // namespace kernelwire::cuda::hopper::few_rows
