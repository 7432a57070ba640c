#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/rowwise/striped_row.h"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/rowwise/histogram.cuh"
#include "kernels/cuda/rowwise/ranking.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// The group of striped_row.h and shortlist.h: the threads of a cluster. A kernel has one.
class SamplingGroup {
 public:
  static constexpr int kMaxThreads = 512;  // In a block. More would have too few registers.

  // A block must not exit while another reads its memory.
  __device__ ~SamplingGroup() { Cluster::Sync(); }

  __device__ static int rank() {
    return static_cast<int>(Cluster::rank() * blockDim.x + threadIdx.x);
  }
  __device__ static int size() { return static_cast<int>(Cluster::count() * blockDim.x); }
  __device__ static constexpr bool stopped() { return false; }

  // Calls take turns at two slots, so that one barrier of the cluster is enough: whoever passes it
  // knows that all have read the slot of the call before.
  __device__ Tally Combine(Tally own) {
    Slot& of_block = shared().of_block[turn_ ^= 1];
    own = CombineLanes(own);
    if (Lane() == 0) shared().by_warp[Warp()] = Slot::Of(own);
    __syncthreads();
    if (Warp() == 0) {
      own = CombineLanes(threadIdx.x < blockDim.x / kWarpSize ? shared().by_warp[Lane()].tally()
                                                              : Tally());
      if (Lane() == 0) of_block = Slot::Of(own);
    }
    Cluster::Sync();
    return CombineLanes(Lane() < Cluster::count() ? Cluster::Peer(&of_block, Lane())->tally()
                                                  : Tally());
  }

  __device__ static void Sync() { Cluster::count() == 1 ? __syncthreads() : Cluster::SyncAll(); }

  __device__ static void ClearFlags() {
    shared().flags[threadIdx.x] = 0;
    Cluster::Sync();
  }
  __device__ static void SetFlags(int member, uint32_t bits) {
    uint32_t* flags = &shared().flags[member & (blockDim.x - 1)];
    atomicOr(Cluster::Peer(flags, member >> LowestBit(blockDim.x)), bits);
  }
  __device__ static uint32_t flags() { return shared().flags[threadIdx.x]; }

  __device__ static SharedHistogram& histogram() { return shared().histogram; }
  __device__ static SharedRanking& ranking() { return shared().ranking; }

 private:
  // A Tally without initializers, which shared memory cannot have.
  struct alignas(16) Slot {
    __device__ static Slot Of(const Tally& tally) { return {tally.key, tally.mass, tally.logit}; }
    __device__ Tally tally() const { return {.key = key, .logit = logit, .mass = mass}; }

    uint64_t key;
    uint64_t mass;
    float logit;
  };

  struct Shared {
    Slot by_warp[kMaxThreads / kWarpSize];
    Slot of_block[2];
    uint32_t flags[kMaxThreads];
    SharedHistogram histogram;
    SharedRanking ranking;
  };

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // A warp reduces 32 bits at a time, so masses are added in three parts that cannot overflow.
  __device__ static Tally CombineLanes(const Tally& own) {
    constexpr int kPartBits = 22;
    const auto own_high = static_cast<uint32_t>(own.key >> 32);
    const uint32_t high = __reduce_max_sync(~0U, own_high);
    const uint32_t low =
        __reduce_max_sync(~0U, own_high == high ? static_cast<uint32_t>(own.key) : 0);
    Tally all = {.key = uint64_t{high} << 32 | low};
    all.logit = __uint_as_float(
        __reduce_max_sync(~0U, own.key == all.key ? __float_as_uint(own.logit) : 0));
    ForEachIndex<3>([&](int part) {
      const uint32_t bits = (own.mass >> part * kPartBits) % (1U << kPartBits);
      all.mass += uint64_t{__reduce_add_sync(~0U, bits)} << part * kPartBits;
    });
    return all;
  }

  int turn_ = 0;
};

}  // namespace kernelwire::cuda
