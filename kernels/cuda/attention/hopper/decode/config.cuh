#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/decode/split_kv.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper {

// The roles of the producer warpgroup's warps. kKeys and kValues also index the rings.
enum DecodeJob : uint8_t { kKeys, kValues, kSchedule, kCheck };
inline constexpr int kRings = 2;

// The decode kernel's warps, in order: the consumers; a warpgroup that widens an FP8 cache;
// and the producer warpgroup.
template <DataType kCacheElementType, int kHeadDimension>
struct DecodeConfig {
  static constexpr DataType kCacheType = kCacheElementType;
  static constexpr bool kFp8 = IsOcpFp8(kCacheType);
  // Of the products. One instruction widens FP8 to float16, but not to bfloat16.
  static constexpr DataType kType = kFp8 ? DataType::kFloat16 : kCacheType;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kRowBytes = BytesOf(kCacheType, kHeadDim);

  static constexpr int kConsumerWarps = kFp8 ? 4 : 8;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kFirstProducerWarp = 2 * kWarpgroupWarps;
  static constexpr int kThreads = (kFirstProducerWarp + kWarpgroupWarps) * kWarpSize;
  static constexpr int kTileRows = kConsumerWarps / kWarpgroupWarps * kWarpgroupRows;
  // Register reallocation (setmaxnreg): the consumers take what the other warps can spare.
  static constexpr int kConsumerRegisters = 224;
  static constexpr int kOtherRegisters = kFp8 ? 104 : 56;

  // A wide output leaves no registers for the queries, and few for scores.
  static constexpr bool kIsWide = kHeadDim > 128;
  static constexpr int kBlockKeys = kIsWide ? 32 : 64;
  using SharedQueries = SharedTile<kWarpgroupRows, 2 * kHeadDim>;

  // More bytes in flight than this are no faster.
  static constexpr int kStages = 48 * 1024 / (kBlockKeys * kRowBytes);
  using Ring = BlockRing<SharedTile<kBlockKeys, kRowBytes>, kStages>;
  // What the consumers read.
  using ReadRing =
      std::conditional_t<kFp8, BlockRing<SharedTile<kBlockKeys, 2 * kHeadDim>, 2>, Ring>;

  CUTE_DEVICE static void SyncConsumers() {
    cutlass::arch::NamedBarrier::sync(kConsumerThreads, 1);
  }

  struct Shared {
    CUTE_DEVICE ReadRing& read(int ring) {
      if constexpr (kFp8) {
        return widened[ring];
      } else {
        return rings[ring];
      }
    }

    Ring rings[kRings];
    std::conditional_t<kFp8, ReadRing, char> widened[kRings];
    std::conditional_t<kIsWide, SharedQueries, char> queries[kTileRows / kWarpgroupRows];
    SegmentQueue segments;
    uint32_t unread;  // Takes copies that only serve to fill L1.
  };
};

// A consumer thread's row of the tile in `half`.
CUTE_DEVICE int TileRowOf(int half) { return Warp() * 16 + half * 8 + Lane() / 4; }

}  // namespace kernelwire::cuda::hopper
