#pragma once

// A fragment is eight evenly spaced elements that one thread loads, converts and stores together.
// Contiguous float32, float16 and bfloat16 move as vectors. Any other type or stride takes a call
// for each fragment, so that kernels need no instantiation for each type.

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/element.h"
#include "kernels/common/half_pair.h"

namespace kernelwire {

inline constexpr int kFragmentSize = 8;

template <typename Number>
using Fragment = std::array<Number, kFragmentSize>;

// Integers wrap around, as unsigned ones do.
template <typename Number>
using Wrapping = std::conditional_t<std::is_integral_v<Number>, uint64_t, Number>;

// Whether float32 would lose bits of some values of `type`.
constexpr bool ExceedsFloat32(DataType type) {
  return BitsOf(type) >= 32 && type != DataType::kFloat32;
}

// Calls body(i) for each index, unrolled, so that a kernel keeps its fragments in registers.
template <int kCount = kFragmentSize, typename Body>
KW_HOST_DEVICE void ForEachIndex(Body body) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int i = 0; i < kCount; ++i) body(i);
}

enum class Overflow : uint8_t { kAsCast, kSaturate };

template <typename Number>
KW_HOST_DEVICE_OUTLINED Number LoadAnyElement(const void* data, DataType type, int64_t index) {
  return LoadElement<Number>(data, type, index);
}

// Only floats can saturate.
template <typename Number>
KW_HOST_DEVICE_OUTLINED void StoreAnyElement(void* data, DataType type, int64_t index, Number value,
                                             Overflow overflow) {
  if constexpr (std::is_floating_point_v<Number>) {
    if (overflow == Overflow::kSaturate)
      return StoreCode(data, type, index, EncodeSaturated(type, value));
  }
  StoreElement(data, type, index, value);
}

// Element i is at data[offset + i / repeat * stride]. Threads may write different elements at once
// unless they are narrower than a byte.
struct StridedSpan {
  void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t offset = 0;
  int64_t stride = 1;
  int64_t repeat = 1;
  int64_t length = 0;

  // How many elements of the fragment that starts at `begin` exist. It may be 0 or less.
  KW_HOST_DEVICE int CountFrom(int64_t begin) const {
    return length - begin < kFragmentSize ? static_cast<int>(length - begin) : kFragmentSize;
  }

  // For a span without repeats.
  KW_HOST_DEVICE StridedSpan Slice(int64_t begin, int64_t count) const {
    return {data, type, offset + begin * stride, stride, 1, count};
  }

  template <typename Number>
  KW_HOST_DEVICE Number Load(int64_t index) const {
    return LoadAnyElement<Number>(data, type,
                                  offset + (repeat == 1 ? index : index / repeat) * stride);
  }

  template <typename Number>
  KW_HOST_DEVICE void Store(int64_t index, Number value,
                            Overflow overflow = Overflow::kAsCast) const {
    StoreAnyElement(data, type, offset + index * stride, value, overflow);
  }

  // Elements past the end read as 0.
  template <typename Number>
  KW_HOST_DEVICE Fragment<Number> LoadFragment(int64_t begin) const;

  // Elements past the end are dropped.
  template <typename Number>
  KW_HOST_DEVICE void StoreFragment(int64_t begin, const Fragment<Number>& fragment,
                                    Overflow overflow = Overflow::kAsCast) const;
};

namespace fragment_internal {

#ifdef __CUDA_ARCH__
inline constexpr bool kOnGpu = true;
#else
inline constexpr bool kOnGpu = false;
#endif

// Double is too rare on a GPU to be worth the code for vectorized accesses.
template <typename Number>
inline constexpr bool kMovesVectors =
    kOnGpu ? std::is_same_v<Number, float> : std::is_floating_point_v<Number>;

// A fragment of `kBytes`-byte elements as it lies in memory.
template <int kBytes>
struct alignas(kBytes == 1 ? 8 : 16) Vector {
  // Null unless the fragment at `begin` is whole, contiguous and, on a GPU, aligned.
  KW_HOST_DEVICE static void* At(const StridedSpan& span, int64_t begin) {
    void* address = static_cast<char*>(span.data) + (span.offset + begin) * kBytes;
    const bool fits = span.stride == 1 && span.repeat == 1 &&
                      begin + kFragmentSize <= span.length &&
                      (!kOnGpu || reinterpret_cast<uintptr_t>(address) % alignof(Vector) == 0);
    return fits ? address : nullptr;
  }

  KW_HOST_DEVICE static void Copy(void* to, const void* from) {
    if constexpr (kOnGpu) {
      *static_cast<Vector*>(to) = *static_cast<const Vector*>(from);
    } else {
      std::memcpy(to, from, sizeof(Vector));
    }
  }

  std::array<uint32_t, kFragmentSize * kBytes / 4> words;
};

// Stores word(i) as each word of the fragment, if it is a vector.
template <int kBytes, typename WordAt>
KW_HOST_DEVICE bool StoreWords(const StridedSpan& span, int64_t begin, WordAt word) {
  void* target = Vector<kBytes>::At(span, begin);
  if (target == nullptr) return false;
  Vector<kBytes> vector;
  ForEachIndex<2 * kBytes>([&](int i) { vector.words[i] = word(i); });
  Vector<kBytes>::Copy(target, &vector);
  return true;
}

template <DataType kType, typename Real>
KW_HOST_DEVICE bool StorePairs(const StridedSpan& span, int64_t begin,
                               const Fragment<Real>& values) {
  return StoreWords<2>(span, begin, [&](int i) -> uint32_t {
    if constexpr (std::is_same_v<Real, float>) {
      return EncodePair<kType>(values[2 * i], values[2 * i + 1]);
    } else {
      return Encode(kType, values[2 * i]) | Encode(kType, values[2 * i + 1]) << 16;
    }
  });
}

template <DataType kType, typename Real>
KW_HOST_DEVICE bool StoreSaturatedBytes(const StridedSpan& span, int64_t begin,
                                        const Fragment<Real>& values) {
  return StoreWords<1>(span, begin, [&](int i) {
    uint32_t word = 0;
    ForEachIndex<4>([&](int byte) {
      word |= static_cast<uint32_t>(EncodeSaturated(kType, values[4 * i + byte])) << 8 * byte;
    });
    return word;
  });
}

template <typename Real>
KW_HOST_DEVICE bool StoreVector(const StridedSpan& span, int64_t begin,
                                const Fragment<Real>& values, Overflow overflow) {
  using enum DataType;
  if (overflow == Overflow::kSaturate) {
    if (span.type == kFp8E4M3) return StoreSaturatedBytes<kFp8E4M3>(span, begin, values);
    return span.type == kInt8 && StoreSaturatedBytes<kInt8>(span, begin, values);
  }
  if (span.type == kFloat16) return StorePairs<kFloat16>(span, begin, values);
  if (span.type == kBFloat16) return StorePairs<kBFloat16>(span, begin, values);
  return span.type == kFloat32 && StoreWords<4>(span, begin, [&](int i) {
           return std::bit_cast<uint32_t>(static_cast<float>(values[i]));
         });
}

template <typename Number>
KW_HOST_DEVICE_OUTLINED Fragment<Number> LoadEach(StridedSpan span, int64_t begin) {
  const int count = span.CountFrom(begin);
  const bool all_alike =
      span.stride == 0 || (span.repeat > 1 && begin % span.repeat + count <= span.repeat);
  Fragment<Number> fragment = {};
  ForEachIndex([&](int i) {
    if (i < count) fragment[i] = all_alike && i > 0 ? fragment[0] : span.Load<Number>(begin + i);
  });
  return fragment;
}

template <typename Number>
KW_HOST_DEVICE_OUTLINED void StoreEach(StridedSpan span, int64_t begin, Fragment<Number> fragment,
                                       Overflow overflow) {
  ForEachIndex([&](int i) {
    if (i < span.CountFrom(begin)) span.Store(begin + i, fragment[i], overflow);
  });
}

}  // namespace fragment_internal

// A fragment's load in flight. A GPU thread does not wait for it before Get(), so start all of an
// item's loads first.
template <typename Number>
class FragmentLoad {
 public:
  KW_HOST_DEVICE explicit FragmentLoad(const StridedSpan& span, int64_t begin = 0) {
    if constexpr (fragment_internal::kMovesVectors<Number>) {
      if (IsHalf(span.type) ? LoadVector<2>(span, begin)
                            : span.type == DataType::kFloat32 && LoadVector<4>(span, begin)) {
        held_as_ = span.type;
        return;
      }
    }
    held_ = std::bit_cast<Words>(fragment_internal::LoadEach<Number>(span, begin));
  }

  KW_HOST_DEVICE Fragment<Number> Get() const {
    if constexpr (fragment_internal::kMovesVectors<Number>) {
      if (held_as_ == DataType::kFloat16) return Widen<DataType::kFloat16>();
      if (held_as_ == DataType::kBFloat16) return Widen<DataType::kBFloat16>();
      if (sizeof(Number) > 4 && held_as_ == DataType::kFloat32) return Widen<DataType::kFloat32>();
    }
    return std::bit_cast<Fragment<Number>>(held_);
  }

 private:
  using Words = std::array<uint32_t, sizeof(Fragment<Number>) / 4>;

  template <int kBytes>
  KW_HOST_DEVICE bool LoadVector(const StridedSpan& span, int64_t begin) {
    using Vector = fragment_internal::Vector<kBytes>;
    const void* source = Vector::At(span, begin);
    if (source == nullptr) return false;
    Vector vector;
    Vector::Copy(&vector, source);
    ForEachIndex<2 * kBytes>([&](int i) { held_[i] = vector.words[i]; });
    return true;
  }

  template <DataType kType>
  KW_HOST_DEVICE Fragment<Number> Widen() const {
    Fragment<Number> fragment;
    ForEachIndex<kFragmentSize / 2>([&](int i) {
      float low = 0;
      float high = 0;
      if constexpr (IsHalf(kType)) {
        DecodePair<kType>(held_[i], low, high);
      } else {
        low = std::bit_cast<float>(held_[2 * i]);
        high = std::bit_cast<float>(held_[2 * i + 1]);
      }
      fragment[2 * i] = low;
      fragment[2 * i + 1] = high;
    });
    return fragment;
  }

  Words held_ = {};  // A vector of `held_as_`, or without one the numbers themselves.
  DataType held_as_ = DataType::kUnset;
};

template <typename Number>
KW_HOST_DEVICE Fragment<Number> StridedSpan::LoadFragment(int64_t begin) const {
  return FragmentLoad<Number>(*this, begin).Get();
}

template <typename Number>
KW_HOST_DEVICE void StridedSpan::StoreFragment(int64_t begin, const Fragment<Number>& fragment,
                                               Overflow overflow) const {
  if constexpr (fragment_internal::kMovesVectors<Number>) {
    if (fragment_internal::StoreVector(*this, begin, fragment, overflow)) return;
  }
  fragment_internal::StoreEach(*this, begin, fragment, overflow);
}

}  // namespace kernelwire
