#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/common/fragment.h"

namespace kernelwire::cuda {

// Calls body(std::integral_constant<DataType, type>()). The type is one of those listed.
template <DataType kFirst, DataType... kRest, typename Body>
__device__ __forceinline__ void WithType(DataType type, Body body) {
  if constexpr (sizeof...(kRest) > 0) {
    if (type != kFirst) return WithType<kRest...>(type, body);
  }
  body(std::integral_constant<DataType, kFirst>());
}

constexpr bool IsFloatRowType(DataType type) { return IsHalf(type) || type == DataType::kFloat32; }

template <typename Body>
__device__ __forceinline__ void WithFloatRowType(DataType type, Body body) {
  WithType<DataType::kBFloat16, DataType::kFloat16, DataType::kFloat32>(type, body);
}

// Adjacent aligned bytes, which move in as few instructions as there can be.
template <int kBytes>
struct alignas(std::min(kBytes, 16)) Words {
  // The compiler would split a plain assignment into words.
  __device__ void WriteTo(void* to) const {
#ifdef __CUDA_ARCH__  // Clang, which lints this file, has no __stwb.
    if constexpr (kBytes == 8) {
      __stwb(static_cast<uint2*>(to), uint2{words[0], words[1]});
    } else {
      ForEachIndex<kBytes / 16>([&](int i) {
        const uint32_t* four = &words[4 * i];
        __stwb(static_cast<uint4*>(to) + i, uint4{four[0], four[1], four[2], four[3]});
      });
    }
#endif
  }

  std::array<uint32_t, kBytes / 4> words;
};

// Converts between floats and kWidth adjacent elements of float32, float16 or bfloat16.
template <DataType kType, int kWidth>
struct Packed {
  using Code = std::conditional_t<IsHalf(kType), uint16_t, uint32_t>;
  using Bits = std::conditional_t<kWidth == 1, Code, Words<std::max(kWidth, 4) * sizeof(Code)>>;

  template <typename ValueAt>
  __device__ static Bits Pack(ValueAt value) {
    Bits bits;
    if constexpr (kWidth == 1 && IsHalf(kType)) {
      bits = static_cast<Code>(EncodePair<kType>(value(0), 0));
    } else if constexpr (kWidth == 1) {
      bits = __float_as_uint(value(0));
    } else if constexpr (IsHalf(kType)) {
      ForEachIndex<kWidth / 2>(
          [&](int i) { bits.words[i] = EncodePair<kType>(value(2 * i), value(2 * i + 1)); });
    } else {
      ForEachIndex<kWidth>([&](int i) { bits.words[i] = __float_as_uint(value(i)); });
    }
    return bits;
  }

  // Calls visit(i, element) for each.
  template <typename Visit>
  __device__ static void Unpack(const Bits& bits, Visit visit) {
    const auto unpack_word = [&](int word_index, uint32_t word) {
      if constexpr (IsHalf(kType)) {
        float low;
        float high;
        DecodePair<kType>(word, low, high);
        visit(2 * word_index, low);
        if constexpr (kWidth > 1) visit(2 * word_index + 1, high);
      } else {
        visit(word_index, __uint_as_float(word));
      }
    };
    if constexpr (kWidth == 1) {
      unpack_word(0, bits);
    } else {
      ForEachIndex<sizeof(Bits) / 4>([&](int i) { unpack_word(i, bits.words[i]); });
    }
  }

  __device__ static Bits Read(const Code* from) { return *reinterpret_cast<const Bits*>(from); }

  template <typename ValueAt>
  __device__ static void Write(Code* to, ValueAt value) {
    if constexpr (kWidth == 1) {
      *to = Pack(value);
    } else {
      Pack(value).WriteTo(to);
    }
  }
};

}  // namespace kernelwire::cuda
