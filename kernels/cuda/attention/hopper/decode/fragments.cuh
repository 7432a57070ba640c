#pragma once

// How the decode kernels bring their operands into the registers of mma.sync.

#include <cstdint>

#include "kernels/common/half_pair.h"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper {

// Four 8 x 8 matrices of 16-bit elements. Each lane gives the shared-memory address of one row.
template <bool kTransposed>
CUTE_DEVICE MmaFragment LoadMatrices(uint32_t address) {
  MmaFragment fragment;
  auto& [a, b, c, d] = fragment.words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(address));
  }
  return fragment;
}

// WidenPair to float16. E4M3's conversion picks half a register for free, if that is not a shift.
template <DataType kFrom, int kFirst>
CUTE_DEVICE uint32_t WidenHalfWord(uint32_t codes) {
  if constexpr (kFrom == DataType::kFp8E4M3) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
    return WidenPair<kFrom, DataType::kFloat16, 0>(halves[kFirst / 2]);
  } else {
    return WidenPair<kFrom, DataType::kFloat16, kFirst>(codes);
  }
}

// The columns of q that a lane holds, in pairs. ldmatrix moves FP8 two elements at a time,
// which permutes every 16 columns of k. The queries follow suit, which is free.
template <bool kFp8>
struct ColumnOrder {
  CUTE_DEVICE static int Of(int pair) {
    return kFp8 ? pair / 2 * 16 + pair % 2 * 2 + Lane() % 4 * 4 : pair * 8 + Lane() % 4 * 2;
  }
};

// One element of a 16-bit type, without a branch.
CUTE_DEVICE float DecodeHalf(DataType type, uint16_t code) {
  float as_float16, as_bfloat16, unused;
  DecodePair<DataType::kFloat16>(code, as_float16, unused);
  DecodePair<DataType::kBFloat16>(code, as_bfloat16, unused);
  return type == DataType::kFloat16 ? as_float16 : as_bfloat16;
}

// Keeps the compiler from holding all that follows from `value` in registers between loops.
CUTE_DEVICE int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename Element>
CUTE_DEVICE Element* Opaque(Element* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// A power of two brings a bfloat16 row's largest element to the top of float16's range, where all
// that are within 2^-31 of it are exact. Returns the factor that makes up for it.
// A quad shares the row, and a lane's pairs are every kStride-th of `words`.
template <int kPairs, int kStride = 1>
CUTE_DEVICE float RoundToFloat16(uint32_t* words) {
  constexpr int kBias = 127;
  constexpr int kTop = 14;
  uint32_t largest = 0;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    largest = __vmaxu2(largest, words[kStride * pair] & 0x7FFF7FFF);
  }
  largest = max(largest >> 16, largest & 0xFFFF);
  largest = max(largest, __shfl_xor_sync(~0U, largest, 1));
  largest = max(largest, __shfl_xor_sync(~0U, largest, 2));
  const int exponent = max(static_cast<int>(largest >> 7) - kBias - kTop, 1 - kBias);
  const float factor = __int_as_float((kBias - exponent) << 23);
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    uint32_t& word = words[kStride * pair];
    float low, high;
    DecodePair<DataType::kBFloat16>(word, low, high);
    word = EncodePair<DataType::kFloat16>(low * factor, high * factor);
  }
  return __int_as_float((kBias + exponent) << 23);
}

}  // namespace kernelwire::cuda::hopper
