#pragma once

// Widens all the quantized weights of a lane's own word, in the order that takes the fewest
// instructions. That permutes K, so the other operand must be permuted likewise.

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/hopper/widen_pair.cuh"

namespace kernelwire::cuda::hopper {

// Integers become floats by lying in a mantissa, and one FMA then takes off their offset. Float16
// has them beside a large power of two. Bfloat16's mantissa is a bit short of a byte, but its
// subnormals continue evenly into its first exponent, so there a byte stands alone. The largest
// factor brings it up to a 64th of its value: see kDivisor.
template <DataType kFrom, DataType kTo>
class WordWidener {
  static constexpr bool kIsFloat16 = kTo == DataType::kFloat16;

 public:
  // Of 4-bit weights, pair i has numbers i and i + 4. Wider ones keep their order.
  static constexpr int kPairs = 16 / BitsOf(kFrom);
  // Results are exactly the weights divided by this, so the accumulators must be multiplied by it.
  static constexpr float kDivisor =
      !kIsFloat16 && (kFrom == DataType::kInt4 || kFrom == DataType::kInt8) ? 64 : 1;

  WordWidener() = default;
  // For INT4 with a zero point, which both halves of `zero` hold as a number.
  CUTE_DEVICE explicit WordWidener(uint32_t zero) {
    for (uint32_t& offset : offsets_)
      offset = MultiplyAddPairs<kTo>(zero, kIsFloat16 ? 0xBC00BC00 : 0xBC80BC80, offset);
  }

  CUTE_DEVICE void Widen(uint32_t codes, uint32_t* pairs) const {
    if constexpr (kFrom == DataType::kInt4) {
      FromInt4(codes, pairs);
      FromInt4(codes >> 8, pairs + 2);
    } else if constexpr (kFrom == DataType::kFp4E2M1) {
      for (int i = 0; i < kPairs; ++i) pairs[i] = WidenNibbles<kFrom, kTo>(codes, i, 0);
    } else if constexpr (kFrom == DataType::kInt8) {
      pairs[0] = FromInt8(__byte_perm(codes, 0, 0x4140));
      pairs[1] = FromInt8(__byte_perm(codes, 0, 0x4342));
    } else if constexpr (kFrom == DataType::kFp8E4M3) {
      pairs[0] = WidenPair<kFrom, kTo, 0>(codes);
      pairs[1] = WidenPair<kFrom, kTo, 2>(codes);
    } else {
      pairs[0] = codes;
    }
  }

  // Puts eight numbers of the other operand in the same order.
  CUTE_DEVICE static uint4 Permute(uint4 numbers) {
    if constexpr (kPairs < 4) return numbers;
    const auto [x, y, z, w] = numbers;
    return {__byte_perm(x, z, 0x5410), __byte_perm(x, z, 0x7632), __byte_perm(y, w, 0x5410),
            __byte_perm(y, w, 0x7632)};
  }

  // The bits under kMask as mantissas. Flipping kSigns makes them unsigned.
  template <uint32_t kMask, uint32_t kSigns>
  CUTE_DEVICE static uint32_t Mantissas(uint32_t codes) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;"  // (codes & mask) ^ constant.
        : "+r"(codes)
        : "n"(kMask), "n"(kSigns | (kIsFloat16 ? 0x64006400 : 0)));
    return codes;
  }

  // Bytes 0 and 2.
  CUTE_DEVICE static uint32_t FromInt8(uint32_t codes) {
    return MultiplyAddPairs<kTo>(Mantissas<0x00FF00FF, 0x00800080>(codes),
                                 kIsFloat16 ? 0x3C003C00 : 0x7F007F00,
                                 kIsFloat16 ? 0xE480E480 : 0xC000C000);
  }

 private:
  // The low byte of each half. Its high nibble stays in place, and takes a factor 16 times smaller.
  CUTE_DEVICE void FromInt4(uint32_t codes, uint32_t* pairs) const {
    pairs[0] = MultiplyAddPairs<kTo>(Mantissas<0x000F000F, 0x00080008>(codes),
                                     kIsFloat16 ? 0x3C003C00 : 0x7F007F00, offsets_[0]);
    pairs[1] = MultiplyAddPairs<kTo>(Mantissas<0x00F000F0, 0x00800080>(codes),
                                     kIsFloat16 ? 0x2C002C00 : 0x7D007D00, offsets_[kIsFloat16]);
  }

  // What the FMAs would give for a low and a high nibble of 0 without them, negated.
  uint32_t offsets_[2] = {kIsFloat16 ? 0xE408E408 : 0xBE00BE00,
                          kIsFloat16 ? 0xD480D480 : 0xBE00BE00};
};

}  // namespace kernelwire::cuda::hopper
