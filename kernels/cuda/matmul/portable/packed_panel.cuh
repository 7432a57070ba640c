#pragma once

// How a step along K of either operand gets to shared memory, and from there to the lanes. A step
// has two halves, and a lane takes eight adjacent elements of a row or a column from each.

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/common/matmul.h"
#include "kernels/cuda/matmul/portable/packed.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::packed {

inline constexpr int kThreads = kTileColumns;
inline constexpr int kHalfK = kStepK / 2;
// A warp has 32 columns of weights, and a lane four of those: its lines.
inline constexpr int kLines = 4;

template <int kBits>
struct alignas(kBits) Codes {
  uint32_t words[kBits / 4];
};

// A thread's share of each step: 16 bytes in each of a few evenly spaced passes. What lies outside
// the matrix, or past the block's range of K, becomes zeros.
template <int kPasses>
struct Copier {
  __device__ __forceinline__ void CopyNextStep(uint32_t stage) {
    ForEachIndex<kPasses>([&](int pass) {
      const bool exists = pass < passes && pass * pass_k < k_left;
      // A step of narrow weights is less than a cache line, so L2 fetches the next ones with it.
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(stage + to +
                                                                                  pass * to_stride),
                   "l"(from + pass * pass_stride), "r"(exists ? 16 : 0)
                   : "memory");
    });
    from += step_stride;
    k_left -= kStepK;
  }

  const std::byte* from;
  int64_t pass_stride;  // In bytes, like the next three.
  int64_t step_stride;
  uint32_t to;  // Within a stage.
  int to_stride;
  int passes;  // That lie within the matrix.
  int pass_k;
  int k_left;
};

// Lines that are contiguous along K stay whole, since a copy takes a turn at shared memory for each
// run of bytes. A warp reads one half of eight lines, so some swap their halves against bank
// conflicts.
template <int kBits, int kCount>
struct LinePanel {
  static constexpr int kLineBytes = kStepK * kBits / 8;
  static constexpr int kBytes = kCount * kLineBytes;
  static constexpr int kChunks = kLineBytes / 16;
  static constexpr int kLinesPerPass = kThreads / kChunks;
  static constexpr int kPasses = kCount / kLinesPerPass;

  __device__ __forceinline__ static uint32_t Offset(unsigned slot, unsigned byte) {
    return slot * kLineBytes + (byte ^ slot * kLineBytes / 128 % 2 * (kLineBytes / 2));
  }

  // Of `count` lines from `first` on, with `k` elements each. A slot holds line line_in(slot).
  template <typename LineIn>
  __device__ __forceinline__ static Copier<kPasses> CopierOf(const std::byte* first,
                                                             int64_t stride_bytes, int count, int k,
                                                             LineIn line_in) {
    const unsigned slot = threadIdx.x / kChunks;
    const unsigned chunk = threadIdx.x % kChunks;
    const int line = line_in(slot);
    return {.from = first + line * stride_bytes + chunk * 16,
            .pass_stride = kLinesPerPass * stride_bytes,
            .step_stride = kLineBytes,
            .to = Offset(slot, chunk * 16),
            .to_stride = kLinesPerPass * kLineBytes,
            .passes = CeilDiv(max(count - line, 0), kLinesPerPass),
            .pass_k = 0,
            .k_left = k - static_cast<int>(chunk) * (128 / kBits)};
  }

  // From slot `first` + Lane() / 4. `first` is a multiple of 8.
  __device__ __forceinline__ static Codes<kBits> Read(const std::byte* panel, int half, int first) {
    const uint32_t offset = Offset(Lane() / 4, (4 * half + Lane() % 4) * kBits);
    return *reinterpret_cast<const Codes<kBits>*>(panel + first * kLineBytes + offset);
  }
};

// The weights, which reach the lanes in the same form whichever way they are contiguous.
template <int kBits>
class WeightPanel {
  using AlongK = LinePanel<kBits, kTileColumns>;

 public:
  using Lines = std::array<Codes<kBits>, kLines>;
  static constexpr int kBytes = AlongK::kBytes;

  // Within a warp's columns. It is the order in which ldmatrix hands out those of a row.
  __device__ __forceinline__ static constexpr unsigned Column(unsigned line, unsigned quad) {
    return kBits == 4 ? 4 * quad + line : 16 * (line / 2) + 2 * quad + line % 2;
  }

  // Of `k` x `columns` weights from `first` on.
  __device__ __forceinline__ static Copier<AlongK::kPasses> CopierOf(const std::byte* first,
                                                                     int64_t stride_bytes,
                                                                     bool is_k_major, int columns,
                                                                     int k) {
    if (is_k_major) {
      return AlongK::CopierOf(first, stride_bytes, columns, k, [](unsigned slot) {
        return slot / 32 * 32 + Column(slot / 8 % kLines, slot % 8);
      });
    }
    // A pass takes one matrix of each half if the codes are bytes, and otherwise one half.
    constexpr int kPassSlots = kBits == 8 ? 8 : kHalfK;
    const unsigned chunk = threadIdx.x % kChunks;
    const unsigned index = threadIdx.x / kChunks;
    const unsigned slot = index / kPassSlots * kHalfK + index % kPassSlots;
    return {.from = first + RowIn(slot) * stride_bytes + chunk * 16,
            .pass_stride = RowIn(kPassSlots) * stride_bytes,
            .step_stride = kStepK * stride_bytes,
            .to = Offset(chunk, slot),
            .to_stride = kPassSlots * kChunks * 16,
            .passes = static_cast<int>(chunk) * (128 / kBits) < columns ? AlongK::kPasses : 0,
            .pass_k = RowIn(kPassSlots),
            .k_left = k - RowIn(slot)};
  }

  __device__ __forceinline__ static Lines Read(const std::byte* panel, int half, bool is_k_major) {
    if (!is_k_major) return ReadTransposed(panel, half);
    Lines lines;
    ForEachIndex<kLines>([&](int i) { lines[i] = AlongK::Read(panel, half, 32 * Warp() + 8 * i); });
    return lines;
  }

 private:
  // Weights that are contiguous along N have a row in each slot, and eight slots make a matrix for
  // ldmatrix. A row's chunks of 16 bytes are permuted against bank conflicts.
  static constexpr int kChunks = kTileColumns * kBits / 128;

  __device__ __forceinline__ static uint32_t Offset(unsigned chunk, unsigned slot) {
    return (slot * kChunks + (chunk ^ slot * kChunks / 8 % kChunks)) * 16;
  }

  // A lane gets two of its eight rows from each of four matrices. Those of bytes are (0, 1), (2,
  // 3), (4, 5) and (6, 7); those of nibbles (0, 2), (4, 6), (1, 3) and (5, 7).
  __device__ __forceinline__ static int RowIn(unsigned slot) {
    const unsigned matrix = slot / 8 % 4;
    const unsigned of_eight =
        kBits == 8 ? 2 * matrix + slot % 2 : 4 * (matrix % 2) + matrix / 2 + 2 * (slot % 2);
    return slot / kHalfK * kHalfK + slot % 8 / 2 * 8 + of_eight;
  }

  __device__ __forceinline__ static Lines ReadTransposed(const std::byte* panel, int half) {
    constexpr int kWarpChunks = kBits / 4;
    Lines lines;
    ForEachIndex<kWarpChunks>([&](int chunk) {
      const std::byte* row = panel + Offset(Warp() * kWarpChunks + chunk, half * kHalfK + Lane());
      uint32_t m[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                   : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
                   : "memory");
      ForEachIndex<2>([&](int byte) {
        const uint32_t first = __byte_perm(m[0], m[1], 0x6420 + 0x1111 * byte);
        const uint32_t second = __byte_perm(m[2], m[3], 0x6420 + 0x1111 * byte);
        if constexpr (kBits == 8) {
          lines[2 * chunk + byte] = {first, second};
        } else {
          constexpr uint32_t kLow = 0x0F0F0F0F;
          lines[2 * byte] = {(first & kLow) | (second << 4 & ~kLow)};
          lines[2 * byte + 1] = {(first >> 4 & kLow) | (second & ~kLow)};
        }
      });
    });
    return lines;
  }
};

}  // namespace kernelwire::cuda::packed
