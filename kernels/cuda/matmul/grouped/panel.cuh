#pragma once

// How one step along K of either operand lies in shared memory, and how it gets there. A line is a
// row of a or a column of b.

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/matmul/grouped/grouped.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::grouped {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
// A step has two halves, each of which lies within one block of scales.
inline constexpr int kHalfK = kScaleBlock;
inline constexpr int kStepK = 2 * kHalfK;

// A lane's share of one line in one half: eight adjacent elements.
template <int kBits>
struct alignas(kBits) Codes {
  uint32_t words[kBits / 4];
};

// [half][line][32 elements]. The four lanes of a quad read one line and the quads adjacent ones, so
// a warp reads contiguous bytes. The halves are 64 bytes out of step, which spares the copies bank
// conflicts too.
template <int kBits, int kLines>
class Panel {
  static constexpr int kLineBytes = kHalfK * kBits / 8;
  static constexpr int kHalfBytes = kLines * kLineBytes + 64;

 public:
  static constexpr int kBytes = 2 * kHalfBytes;

  // Of line `first_line` + Lane() / 4.
  __device__ __forceinline__ static Codes<kBits> Read(const std::byte* panel, int half,
                                                      int first_line) {
    const std::byte* lines = panel + half * kHalfBytes + first_line * kLineBytes;
    return reinterpret_cast<const Codes<kBits>*>(lines)[Lane()];
  }

  // Each thread copies the same 16 bytes of a few lines in every step.
  class Loader {
   public:
    // address_of(line) is null for a line that does not exist. Its place then keeps whatever it
    // holds, which reaches only results that are not stored.
    template <typename AddressOf>
    __device__ __forceinline__ explicit Loader(AddressOf address_of) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) lines_[pass] = address_of(Line(pass));
    }

    // Starts the copies. Elements from `k` on become zeros.
    __device__ __forceinline__ void Load(std::byte* panel, int step, int k) const {
      const auto chunk = static_cast<int>(threadIdx.x % kChunksPerLine);
      const int first = step * kStepK + chunk * (128 / kBits);
      const uint32_t offset = first < k ? static_cast<uint32_t>(first) / 8 * kBits : 0;
      const uint32_t to = static_cast<uint32_t>(__cvta_generic_to_shared(panel)) +
                          chunk / kChunksPerHalf * kHalfBytes + chunk % kChunksPerHalf * 16;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (lines_[pass] == nullptr) continue;
        // A step of narrow weights is less than a cache line, so L2 fetches the next ones with it.
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                         to + Line(pass) * kLineBytes),
                     "l"(__cvta_generic_to_global(lines_[pass] + offset)), "r"(first < k ? 16 : 0)
                     : "memory");
      }
    }

   private:
    static constexpr int kChunksPerHalf = kLineBytes / 16;
    static constexpr int kChunksPerLine = 2 * kChunksPerHalf;
    static constexpr int kLinesPerPass = kThreads / kChunksPerLine;
    static constexpr int kPasses = kLines / kLinesPerPass;
    static_assert(kLines % kLinesPerPass == 0);

    __device__ __forceinline__ static int Line(int pass) {
      return pass * kLinesPerPass + static_cast<int>(threadIdx.x / kChunksPerLine);
    }

    const std::byte* lines_[kPasses];
  };
};

}  // namespace kernelwire::cuda::grouped
