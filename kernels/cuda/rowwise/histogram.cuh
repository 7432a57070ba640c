#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/rowwise/shortlist.h"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/warp_scan.cuh"

namespace kernelwire::cuda {

// The histogram of shortlist.h, for a __shared__ variable of blocks that are whole warps. Each
// block counts in its own memory, and adds up each section of 64 bins. Its first warp then searches
// the sections of the whole cluster together, and after that the bins of one section.
class alignas(16) SharedHistogram {
 public:
  __device__ void Clear() {
    for (unsigned bin = 4 * threadIdx.x; bin < kHistogramBins; bin += 4 * blockDim.x) {
      *reinterpret_cast<uint4*>(&counts_[bin]) = {};
    }
    __syncthreads();
  }

  __device__ void Add(int bin, uint32_t count) { atomicAdd(&counts_[bin], count); }

  __device__ Quantile Find(uint32_t k) {
    __syncthreads();
    constexpr int kThreadBins = 8;
    for (unsigned bin = kThreadBins * threadIdx.x; bin < kHistogramBins;
         bin += kThreadBins * blockDim.x) {
      uint32_t sum = 0;
      ForEachIndex<kThreadBins>([&](int i) { sum += counts_[bin + i]; });
#pragma unroll
      for (int distance = 1; distance < kSectionBins / kThreadBins; distance *= 2) {
        sum += __shfl_xor_sync(~0U, sum, distance);
      }
      if (bin % kSectionBins == 0) sections_[bin / kSectionBins] = sum;
    }
    Cluster::Sync();
    if (Warp() == 0) {
      const Quantile section = Search(sections_, k);
      const int first = section.bin * kSectionBins;
      Quantile found = Search(&counts_[first], section.needed);
      found.bin += first;
      if (Lane() == 0) found_ = found;
    }
    Cluster::Sync();  // Now nobody reads the bins, and a block may clear them.
    return found_;
  }

 private:
  static constexpr int kSectionBins = 2 * kWarpSize;
  static_assert(kSectionBins * kSectionBins == kHistogramBins);

  // Among 64 counts, each of which is added up over the blocks. A lane takes two.
  __device__ static Quantile Search(const uint32_t* counts, uint32_t k) {
    uint32_t even = 0;
    uint32_t odd = 0;
    // Blocks that do not exist are read too, since a branch would make the loads wait in turn.
    ForEachIndex<kMaxClusterBlocks>([&](int block) {
      const uint2 pair = *Cluster::Peer(reinterpret_cast<const uint2*>(counts) + Lane(),
                                        block & (Cluster::count() - 1));
      even += block < Cluster::count() ? pair.x : 0;
      odd += block < Cluster::count() ? pair.y : 0;
    });
    const uint32_t through = SumUpToLane(even + odd);
    const uint32_t wanted = min(k, __shfl_sync(~0U, through, kWarpSize - 1));
    const int lane = __ffs(__ballot_sync(~0U, through >= wanted)) - 1;
    even = __shfl_sync(~0U, even, lane);
    odd = __shfl_sync(~0U, odd, lane);
    const uint32_t needed = wanted - (__shfl_sync(~0U, through, lane) - even - odd);
    return needed <= even ? Quantile{2 * lane, even, needed}
                          : Quantile{2 * lane + 1, odd, needed - even};
  }

  uint32_t counts_[kHistogramBins];
  uint32_t sections_[kSectionBins];
  Quantile found_;
};

}  // namespace kernelwire::cuda
