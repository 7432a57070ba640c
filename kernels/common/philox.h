#pragma once

#include <array>
#include <cstdint>

#include "base/portable.h"

namespace kernelwire {

// For a product in C++, nvcc would also add the operands' upper halves, which are 0.
KW_HOST_DEVICE uint64_t MultiplyWide(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

// Philox4x32 (Salmon et al., 2011): four random words as a pure function of a key and a counter, so
// that every device and every tiling draws the same numbers. Seven rounds pass BigCrush.
template <int kRounds = 10>
KW_HOST_DEVICE std::array<uint32_t, 4> Philox(uint64_t key, std::array<uint32_t, 4> counter) {
  auto key0 = static_cast<uint32_t>(key);
  auto key1 = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < kRounds; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const uint64_t a = MultiplyWide(0xD2511F53, counter[0]);
    const uint64_t b = MultiplyWide(0xCD9E8D57, counter[2]);
    counter = {static_cast<uint32_t>(b >> 32) ^ counter[1] ^ key0, static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter[3] ^ key1, static_cast<uint32_t>(a)};
  }
  return counter;
}

// A key of its own for each pair of seed and offset.
KW_HOST_DEVICE uint64_t PhiloxKey(uint64_t seed, uint64_t offset) {
  const auto words =
      Philox(seed, {static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32), 0, 0});
  return uint64_t{words[1]} << 32 | words[0];
}

}  // namespace kernelwire
