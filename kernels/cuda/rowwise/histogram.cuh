#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/rowwise/shortlist.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {

// The Histogram of shortlist.h, for a __shared__ variable of blocks that are whole warps. Each
// block counts in its own memory, and adds up each section of 64 bins. Its first warp then searches
// the sections of all Blocks together, and after that the bins of one section.
//
// Blocks has count(), Sync(), and Peer(pointer, block) for another block's variable.
template <typename Blocks>
class SharedHistogram {
 public:
  __device__ void Clear() {
    for (unsigned bin = threadIdx.x; bin < kHistogramBins; bin += blockDim.x) {
      low_words_[bin] = high_words_[bin] = 0;
    }
    __syncthreads();
  }

  // Shared memory has no 64-bit atomic add, so whoever overflows a low word carries.
  __device__ void Add(int bin, uint32_t mass) {
    if (atomicAdd(&low_words_[bin], mass) > ~mass) atomicAdd(&high_words_[bin], 1U);
  }

  template <typename Goal>
  __device__ Quantile Find(Goal goal) {
    __syncthreads();
    for (int section = Warp(); section < kSectionBins; section += blockDim.x / kWarpSize) {
      const int bin = section * kSectionBins + Lane();
      const uint64_t sum = RunningSum(MassOf(bin) + MassOf(bin + kWarpSize));
      if (Lane() == kWarpSize - 1) sections_[section] = sum;
    }
    Blocks::Sync();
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
    Blocks::Sync();  // Now nobody reads the bins, and a block may clear them or exit.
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
#pragma unroll 2
    for (int block = 0; block < Blocks::count(); ++block) {
      const SharedHistogram& peer = *Blocks::Peer(this, block);
      even += mass(peer, 2 * Lane());
      odd += mass(peer, 2 * Lane() + 1);
    }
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

struct OneBlock {
  __device__ static int count() { return 1; }
  __device__ static void Sync() { __syncthreads(); }

  template <typename T>
  __device__ static const T* Peer(const T* own, int /*block*/) {
    return own;
  }
};

}  // namespace kernelwire::cuda
