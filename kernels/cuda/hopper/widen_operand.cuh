#pragma once

// Widens quantized weights, stored in their plain order along K, into wgmma's A operand.
//
// Of every 8 adjacent weights of a row, lane t of a quad needs numbers 2t and 2t + 1. So all four
// lanes load the same 16 bytes, which shared memory broadcasts, and each picks its own codes with a
// byte permutation. Neither the weights nor the other operand have to be reordered.

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/cuda/hopper/widen_pair.cuh"
#include "kernels/cuda/hopper/widen_word.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda::hopper {

// Keeps a value in a register. The compiler would rather work it out again for every use, which is
// the wrong choice in a loop that is bound by its instructions. Called by a whole warp.
CUTE_DEVICE uint32_t Pinned(uint32_t value) { return __shfl_sync(~0U, value, Lane()); }

// Integers become floats as in WordWidener.
template <DataType kFrom, DataType kTo>
class OperandWidener {
  static constexpr bool kIsFloat16 = kTo == DataType::kFloat16;
  using Word = WordWidener<kFrom, kTo>;

 public:
  // What a lane gets from 16 bytes. Pair i belongs to weights 8i to 8i + 7.
  static constexpr int kPairs = 16 / BitsOf(kFrom);
  static constexpr float kDivisor = Word::kDivisor;

  // What Widen takes for weights without a zero point.
  CUTE_DEVICE uint32_t offset() const { return offset_; }
  // The same for INT4 with one, which both halves of `zero` hold as a number.
  CUTE_DEVICE uint32_t OffsetFor(uint32_t zero) const {
    return MultiplyAddPairs<kTo>(zero, kIsFloat16 ? 0xBC00BC00 : 0xBC80BC80, offset_);
  }

  // `unit` is in shared memory.
  CUTE_DEVICE void Widen(const uint4& unit, uint32_t offset, uint32_t (&pairs)[kPairs]) const {
    if constexpr (kFrom == DataType::kFp8E4M3) {
      // Here two narrow loads cost less than a wide one and its permutations.
      const uint16_t* own = reinterpret_cast<const uint16_t*>(&unit) + Lane() % 4;
      for (int i = 0; i < 2; ++i) pairs[i] = WidenPair<kFrom, kTo, 0>(own[4 * i]);
    } else {
      const uint4 codes = unit;
      WidenWords(codes.x, codes.y, offset, &pairs[0]);
      WidenWords(codes.z, codes.w, offset, &pairs[kPairs / 2]);
    }
  }

 private:
  CUTE_DEVICE void WidenWords(uint32_t low, uint32_t high, uint32_t offset, uint32_t* pairs) const {
    if constexpr (kFrom == DataType::kInt4) {
      pairs[0] = FromInt4(Permute(low, 0, selector_), offset);
      pairs[1] = FromInt4(Permute(high, 0, selector_), offset);
    } else if constexpr (kFrom == DataType::kFp4E2M1) {
      FromFp4(Permute(low, high, selector_), offset, pairs[0], pairs[1]);
    } else {
      pairs[0] = Word::FromInt8(Permute(low, high, selector_));
    }
  }

  // Unlike __byte_perm, it gives the sign of a byte where the selector's nibble has its top bit.
  CUTE_DEVICE static uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
  }

  // Integers go to bytes 0 and 2, and FP4 codes to bytes 0 and 1.
  CUTE_DEVICE static uint32_t Selector(uint32_t lane) {
    if (kFrom == DataType::kInt4) return lane * 0x101;
    if (kFrom == DataType::kFp4E2M1) return lane * 0x11 + 0x40;
    return lane * 0x202 + 0x100;
  }

  // What the FMA would give for a weight of 0 without it, negated.
  CUTE_DEVICE static uint32_t Offset() {
    if (kFrom == DataType::kInt4) return kIsFloat16 ? 0xD480E408 : 0xBE00BE00;
    return kIsFloat16 ? 0xE00CE00C : 0xC28CC28C;
  }

  // Both halves have the same byte. The upper keeps its high nibble, and a factor 16 times smaller.
  CUTE_DEVICE static uint32_t FromInt4(uint32_t codes, uint32_t offset) {
    return MultiplyAddPairs<kTo>(Word::template Mantissas<0x00F0000F, 0x00800008>(codes),
                                 kIsFloat16 ? 0x2C003C00 : 0x7D007F00, offset);
  }

  // Four codes select from a table of doubled magnitudes, in which a negative code finds 0. The
  // same with the signs flipped gives the others, and so bytes of 12 plus twice each weight.
  CUTE_DEVICE static void FromFp4(uint32_t codes, uint32_t offset, uint32_t& first,
                                  uint32_t& second) {
    const auto look_up = [](uint32_t four) { return Permute(0x03020100, 0x0C080604, four); };
    const uint32_t bytes = 0x0C0C0C0C + look_up(codes) - look_up(codes ^ 0x8888);
    const auto pair = [&](uint32_t selector) {
      return MultiplyAddPairs<kTo>(Permute(bytes, kIsFloat16 ? 0x64 : 0x43, selector),
                                   kIsFloat16 ? 0x38003800 : 0x3F003F00, offset);
    };
    first = pair(0x4140);
    second = pair(0x4342);
  }

  uint32_t selector_ = Pinned(Selector(Lane() % 4));
  // The selector adds only zeros. It hides the constant, for which the FMAs have no room.
  uint32_t offset_ = Offset() | selector_ >> 16;
};

}  // namespace kernelwire::cuda::hopper
