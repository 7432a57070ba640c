#include <cstdint>

#include "kernels/cuda/transfer/zero_copy.h"

namespace kernelwire::cuda {
namespace {

constexpr int kThreads = 256;
// A load from the host takes over a microsecond, so each thread has several under way.
constexpr int kWordsInFlight = 8;

static_assert(sizeof(uint4) == kZeroCopyWordBytes);

__device__ uint64_t Nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

__device__ void CopyWords(std::byte* to, const std::byte* from, int bytes) {
  const int words = bytes / static_cast<int>(kZeroCopyWordBytes);
  for (int first = threadIdx.x; first < words; first += kThreads * kWordsInFlight) {
    uint4 held[kWordsInFlight];
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const int word = first + i * kThreads;
      held[i] = word < words ? __ldcv(reinterpret_cast<const uint4*>(from) + word) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const int word = first + i * kThreads;
      if (word < words) reinterpret_cast<uint4*>(to)[word] = held[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    FetchKernel(std::byte* to, const std::byte* pinned, int bytes, Completion* completion) {
  CopyWords(to, pinned, bytes);
  __syncthreads();
  if (threadIdx.x == 0) completion->fetched_ns = Nanoseconds();
}

__global__ void __launch_bounds__(kThreads)
    DeliverKernel(std::byte* pinned, const std::byte* from, int bytes, Completion* completion) {
  if (threadIdx.x == 0) completion->delivering_ns = Nanoseconds();
  CopyWords(pinned, from, bytes);
  // The barrier orders every thread's stores before the fence, and the fence before the flag.
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&completion->is_delivered) = 1;
}

}  // namespace

cudaError_t Fetch(std::byte* to, const std::byte* pinned, int bytes, Completion* completion,
                  cudaStream_t stream) {
  FetchKernel<<<1, kThreads, 0, stream>>>(to, pinned, bytes, completion);
  return cudaGetLastError();
}

cudaError_t Deliver(std::byte* pinned, const std::byte* from, int bytes, Completion* completion,
                    cudaStream_t stream) {
  DeliverKernel<<<1, kThreads, 0, stream>>>(pinned, from, bytes, completion);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
