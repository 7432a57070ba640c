#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/portable.h"

namespace kernelwire {

// What a format's largest exponent is used for.
enum class Specials : uint8_t {
  kIeee,     // Infinity and NaN.
  kNanOnly,  // Numbers, except that all ones is NaN. Overflow gives NaN.
  kNone,     // Numbers. Overflow saturates.
};

// Converts between float or double and the codes of a narrower sign-exponent-mantissa format.
template <int kExponentBits, int kMantissaBits, Specials kSpecials>
struct NarrowFloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  static constexpr uint32_t kInfinity = kSign - (1U << kMantissaBits);
  static constexpr uint32_t kLargest = kSpecials == Specials::kIeee      ? kInfinity - 1
                                       : kSpecials == Specials::kNanOnly ? kSign - 2
                                                                         : kSign - 1;
  // What a positive NaN becomes. Without a code for it, that is -0, as in ml_dtypes.
  static constexpr uint32_t kNan = kSpecials == Specials::kIeee
                                       ? kInfinity | 1U << (kMantissaBits - 1)
                                   : kSpecials == Specials::kNanOnly ? kSign - 1
                                                                     : kSign;

  KW_HOST_DEVICE static float Decode(uint32_t code) {
    const uint32_t magnitude = code & (kSign - 1);
    // With its fields moved to a float's, the code is the right number but for the bias.
    float value = std::bit_cast<float>(magnitude << (23 - kMantissaBits)) *
                  std::bit_cast<float>(static_cast<uint32_t>(254 - kBias) << 23);
    if (magnitude > kLargest) {
      value = kSpecials == Specials::kIeee && magnitude == kInfinity
                  ? std::numeric_limits<float>::infinity()
                  : std::numeric_limits<float>::quiet_NaN();
    }
    // A GPU's negation need not keep the sign of a NaN.
    const uint32_t sign = (code & kSign) << (31 - kExponentBits - kMantissaBits);
    return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | sign);
  }

  // Rounds once, to nearest even.
  template <typename Real>
  KW_HOST_DEVICE static uint32_t Encode(Real value) {
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
    constexpr int kWideMantissaBits = std::numeric_limits<Real>::digits - 1;
    constexpr int kDropped = kWideMantissaBits - kMantissaBits;
    constexpr Bits kRebias = Bits{std::numeric_limits<Real>::max_exponent - 1 - kBias}
                             << kWideMantissaBits;
    constexpr Bits kSmallestNormal = kRebias + (Bits{1} << kWideMantissaBits);

    const Bits bits = std::bit_cast<Bits>(value);
    const Bits magnitude = bits & (~Bits{0} >> 1);
    const uint32_t sign = bits != magnitude ? kSign : 0;
    if (magnitude > std::bit_cast<Bits>(std::numeric_limits<Real>::infinity())) {
      return sign ^ kNan;
    }
    if (magnitude < kSmallestNormal) {
      // Adding a number whose last place is one subnormal step makes the hardware round.
      constexpr Bits kAnchor = kSmallestNormal + (Bits{kDropped} << kWideMantissaBits);
      const Real sum = std::bit_cast<Real>(magnitude) + std::bit_cast<Real>(kAnchor);
      return sign | static_cast<uint32_t>(std::bit_cast<Bits>(sum) - kAnchor);
    }
    const Bits half = (Bits{1} << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
    const Bits code = (magnitude - kRebias + half) >> kDropped;
    if (code > kLargest) return sign | (kSpecials == Specials::kNone ? kLargest : kLargest + 1);
    return sign | static_cast<uint32_t>(code);
  }
};

using Float16Format = NarrowFloat<5, 10, Specials::kIeee>;
using BFloat16Format = NarrowFloat<8, 7, Specials::kIeee>;
using E4M3Format = NarrowFloat<4, 3, Specials::kNanOnly>;
using E5M2Format = NarrowFloat<5, 2, Specials::kIeee>;
using E2M3Format = NarrowFloat<2, 3, Specials::kNone>;
using E3M2Format = NarrowFloat<3, 2, Specials::kNone>;
using E2M1Format = NarrowFloat<2, 1, Specials::kNone>;

// Powers of two, rounded as in ml_dtypes: ties go up, and so does all between the two smallest.
// Zero, negative numbers and overflow give NaN.
struct E8M0Format {
  static constexpr uint32_t kNan = 0xFF;
  static constexpr uint32_t kLargest = 0xFE;
  static constexpr float kSmallestValue = 0x1p-127F;

  KW_HOST_DEVICE static float Decode(uint32_t code) {
    if (code == kNan) return std::numeric_limits<float>::quiet_NaN();
    return code == 0 ? kSmallestValue : std::bit_cast<float>(code << 23);
  }

  template <typename Real>
  KW_HOST_DEVICE static uint32_t Encode(Real value) {
    const auto single = static_cast<float>(value);
    if (!(single > 0)) return kNan;
    if (single <= kSmallestValue) return 0;
    const uint32_t code = (std::bit_cast<uint32_t>(single) + (1U << 22)) >> 23;
    return code < kNan ? code : kNan;
  }
};

}  // namespace kernelwire
