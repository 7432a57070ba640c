#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/decode/merge.cuh"
#include "kernels/cuda/attention/hopper/decode/split_kv.cuh"

namespace kernelwire::cuda::hopper {

// The roles of the producer warpgroup's warps. kKeys and kValues also index the rings.
enum DecodeJob : uint8_t { kKeys, kValues, kSchedule, kCheck };
inline constexpr int kRings = 2;

// Who multiplies a block of keys.
enum class Multiplier : uint8_t {
  kWarp,       // With mma.sync. Warps that few rows leave over split the block's keys.
  kWarpgroup,  // With wgmma, for many rows.
};

inline constexpr int kRowsPerWarp = 16;

// The decode kernel's warps, in order: the consumers; a warpgroup that widens an FP8 cache, if
// wgmma is to read it; and the producer warpgroup.
template <DataType kCacheElementType, int kHeadDimension, Multiplier kMultiplier>
struct DecodeConfig {
  static constexpr DataType kCacheType = kCacheElementType;
  static constexpr bool kFp8 = IsOcpFp8(kCacheType);
  // Of the products. One instruction widens FP8 to float16, but not to bfloat16.
  static constexpr DataType kType = kFp8 ? DataType::kFloat16 : kCacheType;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kRowBytes = BytesOf(kCacheType, kHeadDim);
  static constexpr bool kWarpgroups = kMultiplier == Multiplier::kWarpgroup;
  static constexpr bool kWidensInRegisters = kFp8 && !kWarpgroups;
  static constexpr bool kWidensInShared = kFp8 && kWarpgroups;

  // The shortest rows have the most scores for their bytes.
  static constexpr int kConsumerWarps = (kWarpgroups ? !kFp8 : kRowBytes < kPanelBytes) ? 8 : 4;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kFirstProducerWarp =
      kConsumerWarps + (kWidensInShared ? kWarpgroupWarps : 0);
  static constexpr int kThreads = (kFirstProducerWarp + kWarpgroupWarps) * kWarpSize;
  static constexpr int kTileRows = kConsumerWarps * kRowsPerWarp;

  static constexpr int kBlockKeys = kWarpgroups ? 64 : std::max(16384 / kRowBytes, 64);
  // What a consumer takes at a time.
  static constexpr int kSliceKeys = kWarpgroups ? kBlockKeys : kBlockKeys / kConsumerWarps;

  // A thread block that takes only half of an SM's registers can overlap the end of the previous
  // kernel and the start of the next.
  static constexpr bool kSharesMultiprocessor = kThreads == 256 && kHeadDim <= 128;
  // Register reallocation (setmaxnreg): the consumers take what the other warps can spare.
  static constexpr bool kMovesRegisters = kHeadDim <= 128;
  static constexpr int kConsumerRegisters = kSharesMultiprocessor ? 192 : (kWarpgroups ? 224 : 216);
  static constexpr int kOtherRegisters =
      kSharesMultiprocessor ? 64 : (kWidensInShared ? 104 : 504 - 2 * kConsumerRegisters);

  // More bytes in flight than this are no faster. A warpgroup keeps its values a block longer.
  static constexpr int kStages = kWarpgroups ? 768 / kRowBytes : 2;
  using Ring = BlockRing<SharedTile<kBlockKeys, std::max(kRowBytes, kPanelBytes)>, kStages>;
  // What the consumers read.
  using ReadRing =
      std::conditional_t<kWidensInShared, BlockRing<SharedTile<kBlockKeys, 2 * kHeadDim>, 2>, Ring>;

  struct Shared {
    CUTE_DEVICE ReadRing& read(int ring) {
      if constexpr (kWidensInShared) {
        return widened[ring];
      } else {
        return rings[ring];
      }
    }

    Ring rings[kRings];
    std::conditional_t<kWidensInShared, ReadRing, char> widened[kRings];
    SegmentQueue segments;
    uint32_t unread;  // Takes copies that only serve to fill L1.
    // Where warps that split the keys meet, half of their rows at a time.
    PartialRow<kHeadDim> exchange[kWarpgroups ? 1 : kTileRows / 2];
  };
};

}  // namespace kernelwire::cuda::hopper
