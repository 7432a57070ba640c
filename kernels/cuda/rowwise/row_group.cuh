#pragma once

#include <cuda_runtime.h>

#include <array>
#include <bit>
#include <cstdint>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {

// The threads of a block that differ only in threadIdx.y share a row. Neighbouring threads take
// neighbouring rows if those are what lies side by side in memory, and otherwise blockDim.x is 1.
// A block is whole warps, and a group is a power of two or whole warps. The whole block must call
// the methods that combine the members' values.
struct RowGroup {
  static constexpr unsigned kMaxThreads = 512;
  static constexpr unsigned kMaxThreadsAcross = 256;  // Where blockDim.x is above 1.

  __device__ static int rank() { return static_cast<int>(threadIdx.y); }
  __device__ static int size() { return static_cast<int>(blockDim.y); }
  // Among the groups of the grid that have the same blockIdx.y.
  __device__ static uint32_t index() {
    return (blockIdx.x * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
  }

  // As ThreadGroup's.
  template <typename T, typename Merge>
  __device__ static T Reduce(T value, Merge merge) {
#pragma unroll
    for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < blockDim.x || distance >= Span()) continue;
      value = merge(value, Shuffle(value, [&](uint32_t word) {
                      return __shfl_xor_sync(~0U, word, static_cast<int>(distance));
                    }));
    }
    if (Span() <= Step()) return value;

    const T* of_span = Publish(value);
    const unsigned first = Own() & (Step() - 1);
    value = of_span[first];
#pragma unroll 4
    for (unsigned i = first + Step(); i < Span(); i += Step()) value = merge(value, of_span[i]);
    __syncthreads();  // The next call overwrites it.
    return value;
  }

  // Merges a value that all members have with those of the same group in the cluster's other
  // blocks. A cluster's blocks have a blockDim.z of 1, and a blockDim.x of at most a warp.
  template <typename T, typename Merge>
  __device__ static T ReduceCluster(T value, Merge merge) {
    if (Cluster::count() == 1) return value;
    __shared__ T by_group[kWarpSize];
    T* own = &by_group[threadIdx.x];
    if (rank() == 0) *own = value;
    Cluster::Sync();
    value = *Cluster::Peer(own, 0);
#pragma unroll 4
    for (int block = 1; block < Cluster::count(); ++block) {
      value = merge(value, *Cluster::Peer(own, block));
    }
    Cluster::Sync();  // The block may now overwrite it, or exit.
    return value;
  }

  // How many members of a group each of its warps has. Their ranks are consecutive.
  __device__ static int size_in_warp() {
    return min(size(), static_cast<int>(Step() / blockDim.x));
  }

  template <typename Number>
  struct Sums {
    Number before;  // Of the lower ranks.
    Number total;
  };

  // Over the members in this thread's warp. Only that warp must call it.
  template <typename Number>
  __device__ static Sums<Number> ScanInWarp(Number value) {
    if (blockDim.x >= kWarpSize) return {0, value};
    const int lanes = static_cast<int>(min(Span(), kWarpSize));
    const unsigned lane = Own() & (lanes - 1);
    const auto from_below = [&](Number x, unsigned distance) {
      const Number lower = __shfl_up_sync(~0U, x, distance, lanes);
      return lane >= distance ? lower : Number{0};
    };
#pragma unroll
    for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= blockDim.x && distance < Span()) value += from_below(value, distance);
    }
    const auto last = static_cast<int>(lanes - blockDim.x + threadIdx.x);
    return {from_below(value, blockDim.x), __shfl_sync(~0U, value, last, lanes)};
  }

  // Over the group's warps. The members in each have the same value.
  template <typename Number>
  __device__ static Sums<Number> ScanWarps(Number value) {
    if (Span() <= Step()) return {0, value};
    const Number* of_span = Publish(value);
    Sums<Number> sums = {0, 0};
#pragma unroll 4
    for (unsigned i = Own() & (Step() - 1); i < Span(); i += Step()) {
      if (i == Own()) sums.before = sums.total;
      sums.total += of_span[i];
    }
    __syncthreads();  // The next call overwrites it.
    return sums;
  }

 private:
  // The threads with one threadIdx.z, and this one's place among them.
  __device__ static unsigned Span() { return blockDim.x * blockDim.y; }
  __device__ static unsigned Own() { return threadIdx.y * blockDim.x + threadIdx.x; }
  // From a thread to the next of its group that is in another warp.
  __device__ static unsigned Step() { return max(blockDim.x, kWarpSize); }

  template <typename T, typename ShuffleWord>
  __device__ static T Shuffle(T value, ShuffleWord shuffle) {
    auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / sizeof(uint32_t)>>(value);
#pragma unroll
    for (uint32_t& word : words) word = shuffle(word);
    return std::bit_cast<T>(words);
  }

  // Gives every thread the values of its span. Only threads that hold several rows have wide ones.
  template <typename T>
  __device__ static const T* Publish(T value) {
    __shared__ __align__(16) T by_thread[sizeof(T) > 8 ? kMaxThreadsAcross : kMaxThreads];
    T* of_span = by_thread + threadIdx.z * Span();
    of_span[Own()] = value;
    __syncthreads();
    return of_span;
  }
};

}  // namespace kernelwire::cuda
