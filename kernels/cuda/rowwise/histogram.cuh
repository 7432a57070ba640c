#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/rowwise/shortlist.h"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// The Histogram of shortlist.h, for a __shared__ variable of blocks that are whole warps. Each
// block counts in its own memory, and adds up each section of 64 bins. Its first warp then searches
// the sections of the whole cluster together, and after that the bins of one section.
class alignas(16) SharedHistogram {
 public:
  __device__ void Clear() {
    for (unsigned bin = 4 * threadIdx.x; bin < kHistogramBins; bin += 4 * blockDim.x) {
      *reinterpret_cast<uint4*>(&low_words_[bin]) =
          *reinterpret_cast<uint4*>(&high_words_[bin]) = {};
    }
    __syncthreads();
  }

  // Shared memory has no 64-bit atomic add, so whoever overflows a low word carries.
  __device__ void Add(int bin, uint32_t mass) {
    if (atomicAdd(&low_words_[bin], mass) > ~mass) atomicAdd(&high_words_[bin], 1U);
  }

  // Without a branch for each, the additions are in flight together.
  __device__ void Add(const Fragment<uint32_t>& bins, const Fragment<uint32_t>& masses) {
    Fragment<uint32_t> before;
    ForEachIndex([&](int i) {  // Threads with nothing to add must not queue for one bin.
      before[i] = atomicAdd(&low_words_[masses[i] != 0 ? bins[i] : Lane()], masses[i]);
    });
    bool carries = false;
    ForEachIndex([&](int i) { carries |= before[i] > ~masses[i]; });
    if (!carries) return;
    ForEachIndex([&](int i) {
      if (before[i] > ~masses[i]) atomicAdd(&high_words_[bins[i]], 1U);
    });
  }

  template <typename Goal>
  __device__ Quantile Find(Goal goal) {
    __syncthreads();
    constexpr int kThreadBins = 8;
    for (unsigned bin = kThreadBins * threadIdx.x; bin < kHistogramBins;
         bin += kThreadBins * blockDim.x) {
      uint64_t sum = 0;
      ForEachIndex<kThreadBins>([&](int i) { sum += MassOf(bin + i); });
#pragma unroll
      for (int distance = 1; distance < kSectionBins / kThreadBins; distance *= 2) {
        sum += __shfl_xor_sync(~0U, sum, distance);
      }
      if (bin % kSectionBins == 0) sections_[bin / kSectionBins] = sum;
    }
    Cluster::Sync();
    if (Warp() == 0) {
      const Quantile section =
          Search([](const SharedHistogram& block, int i) { return block.sections_[i]; }, goal);
      const int first = section.bin * kSectionBins;
      Quantile found =
          Search([&](const SharedHistogram& block, int i) { return block.MassOf(first + i); },
                 [&](uint64_t) { return section.needed; });
      found.bin += first;
      if (Lane() == 0) found_ = found;
    }
    Cluster::Sync();  // Now nobody reads the bins, and a block may clear them or exit.
    return found_;
  }

 private:
  static constexpr int kSectionBins = 2 * kWarpSize;
  static_assert(kSectionBins * kSectionBins == kHistogramBins);

  __device__ uint64_t MassOf(int bin) const {
    return uint64_t{high_words_[bin]} << 32 | low_words_[bin];
  }

  // Over the lanes up to this one.
  __device__ static uint64_t RunningSum(uint64_t value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t lower = __shfl_up_sync(~0U, value, distance);
      if (Lane() >= distance) value += lower;
    }
    return value;
  }

  // Among 64 masses, each of which is the sum of mass(block, i) over the blocks. A lane takes two.
  template <typename Mass, typename Goal>
  __device__ Quantile Search(Mass mass, Goal goal) const {
    uint64_t even = 0;
    uint64_t odd = 0;
    // Blocks that do not exist are read too, since a branch would make the loads wait in turn.
    ForEachIndex<kMaxClusterBlocks>([&](int block) {
      const SharedHistogram& peer = *Cluster::Peer(this, block & (Cluster::count() - 1));
      const uint64_t exists = block < Cluster::count() ? ~uint64_t{0} : 0;
      even += mass(peer, 2 * Lane()) & exists;
      odd += mass(peer, 2 * Lane() + 1) & exists;
    });
    const uint64_t through = RunningSum(even + odd);
    const uint64_t wanted = goal(__shfl_sync(~0U, through, kWarpSize - 1));
    const int lane = __ffs(__ballot_sync(~0U, through >= wanted)) - 1;
    even = __shfl_sync(~0U, even, lane);
    odd = __shfl_sync(~0U, odd, lane);
    const uint64_t needed = wanted - (__shfl_sync(~0U, through, lane) - even - odd);
    return needed <= even ? Quantile{2 * lane, even, needed}
                          : Quantile{2 * lane + 1, odd, needed - even};
  }

  uint32_t low_words_[kHistogramBins];
  uint32_t high_words_[kHistogramBins];
  uint64_t sections_[kSectionBins];
  Quantile found_;
};

}  // namespace kernelwire::cuda
