#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>
#include <type_traits>

#include "kernels/common/attention/params.h"
#include "kernels/common/attention/sequences.h"
#include "kernels/cuda/attention/hopper/block_ring.cuh"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"
#include "kernels/cuda/attention/hopper/operand_maps.h"

namespace kernelwire::cuda::hopper {

// The roles of the warps of the last warpgroup. kKeys and kValues also index the rings.
enum DecodeJob : uint8_t { kKeys, kValues, kFaults };

// The decode kernel's warpgroups, in order: the consumer; with an FP8 cache, one that widens keys
// and one that widens values; and the producer, whose warps load keys, load values and report
// faults. The general variant adds softcap, ALiBi, masks and small pages.
template <DataType kElementType, int kHeadDimension, bool kFp8, bool kIsGeneral>
struct DecodeConfig {
  static constexpr DataType kType = kElementType;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kFp8Cache = kFp8;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr int kStoredRowBytes = kFp8 ? kHeadDim : 2 * kHeadDim;
  static constexpr int kBlockKeys = 16384 / kStoredRowBytes;
  static constexpr int kFirstLoaderWarp = (kFp8 ? 3 : 1) * kWarpgroupWarps;
  static constexpr int kThreads = (kFirstLoaderWarp + kWarpgroupWarps) * 32;
  // A thread block that takes only half of an SM's registers can overlap the end of the previous
  // kernel and the start of the next.
  static constexpr bool kSharesMultiprocessor = !kFp8 && !kGeneral && kHeadDim <= 128;
  // Register reallocation (setmaxnreg): the consumer takes what the other warpgroups can spare.
  static constexpr bool kMovesRegisters = kFp8 || kSharesMultiprocessor;
  static constexpr int kConsumerRegisters = kFp8 ? 248 : 192;
  static constexpr int kOtherRegisters = kFp8 ? 88 : 64;

  // More bytes in flight than this measured slower: they only make the thread blocks drift apart.
  using StoredRing = BlockRing<SharedTile<kBlockKeys, kStoredRowBytes>, kFp8 ? 3 : 2>;
  using WideRing =
      std::conditional_t<kFp8, BlockRing<SharedTile<kBlockKeys, 2 * kHeadDim>, 1>, StoredRing>;

  using Softmax = OnlineSoftmax</*kPrescaled=*/kGeneral>;

  struct Arguments {
    CacheMaps cache;
    AttentionParams params;
    SequenceCheck check;
    cutlass::FastDivmod group;  // The query heads of a KV head.
    float* scratch;
    uint32_t* counters;
    bool dependent;
    bool gathers_rows;  // Instead of loading boxes.
  };

  struct Shared {
    // What the consumer reads.
    CUTE_DEVICE WideRing& wide(DecodeJob which) {
      if constexpr (kFp8) {
        return widened[which];
      } else {
        return stored[which];
      }
    }

    StoredRing stored[2];
    std::conditional_t<kFp8, WideRing, char> widened[2];
  };
};

}  // namespace kernelwire::cuda::hopper
