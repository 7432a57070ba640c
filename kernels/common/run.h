#pragma once

// A run is up to eight evenly spaced elements that one thread loads, converts and stores together.
// Any types and strides work; full, contiguous and aligned runs of the common types are fast.

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "base/element.h"
#include "kernels/common/half_pair.h"

namespace kernelwire {

inline constexpr int kRunElements = 8;

// Real is float or double.
template <typename Real>
using Run = std::array<Real, kRunElements>;

enum class Overflow : uint8_t { kAsCast, kSaturate };

template <typename Real>
KW_HOST_DEVICE_OUTLINED Real LoadAnyElement(const void* data, DataType type, int64_t index) {
  return LoadElement<Real>(data, type, index);
}

template <typename Real>
KW_HOST_DEVICE_OUTLINED void StoreAnyElement(void* data, DataType type, int64_t index, Real value,
                                             Overflow overflow) {
  StoreCode(data, type, index,
            overflow == Overflow::kSaturate ? EncodeSaturated(type, value) : Encode(type, value));
}

// Calls body(i) for each index of a run, unrolled, so that a kernel keeps its runs in registers.
template <int kCount = kRunElements, typename Body>
KW_HOST_DEVICE void ForRun(Body body) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int i = 0; i < kCount; ++i) body(i);
}

// Where a run is.
struct RunRef {
  // The words of a run of `kBytes`-byte elements.
  template <int kBytes>
  struct alignas(kBytes == 1 ? 8 : 16) Words {
    std::array<uint32_t, kRunElements * kBytes / 4> words;
  };

  // Null unless the run is such words.
  template <int kBytes>
  KW_HOST_DEVICE Words<kBytes>* AsWords() const {
    void* address = static_cast<char*>(data) + first * kBytes;
    const bool fits = count >= kRunElements && stride == 1 &&
                      reinterpret_cast<uintptr_t>(address) % alignof(Words<kBytes>) == 0;
    return fits ? static_cast<Words<kBytes>*>(address) : nullptr;
  }

  void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t first = 0;  // In elements.
  int64_t stride = 1;
  int64_t count = 0;  // The elements from `first` on that exist. It may be negative or above eight.
};

// A run on its way from memory. A GPU thread does not wait for it before Get(), so start all of an
// item's loads first. Elements that do not exist read as 0.
template <typename Real>
class RunLoad {
 public:
  KW_HOST_DEVICE explicit RunLoad(const RunRef& run) {
    if constexpr (std::is_same_v<Real, float>) {
      if (IsHalf(run.type) ? LoadWords<2>(run)
                           : run.type == DataType::kFloat32 && LoadWords<4>(run)) {
        held_as_ = run.type;
        return;
      }
    }
    ForRun([&](int i) {
      if (i < run.count)
        held_[i] = LoadAnyElement<Real>(run.data, run.type, run.first + i * run.stride);
    });
  }

  KW_HOST_DEVICE Run<Real> Get() const {
    if constexpr (std::is_same_v<Real, float>) {
      if (held_as_ == DataType::kFloat16) return DecodePairs<DataType::kFloat16>();
      if (held_as_ == DataType::kBFloat16) return DecodePairs<DataType::kBFloat16>();
    }
    return held_;
  }

 private:
  template <int kBytes>
  KW_HOST_DEVICE bool LoadWords(const RunRef& run) {
    const auto* source = run.AsWords<kBytes>();
    if (source == nullptr) return false;
    const auto loaded = *source;
    ForRun<2 * kBytes>([&](int i) { held_[i] = std::bit_cast<float>(loaded.words[i]); });
    return true;
  }

  template <DataType kType>
  KW_HOST_DEVICE Run<float> DecodePairs() const {
    Run<float> values;
    ForRun<kRunElements / 2>([&](int i) {
      DecodePair<kType>(std::bit_cast<uint32_t>(held_[i]), values[2 * i], values[2 * i + 1]);
    });
    return values;
  }

  Run<Real> held_ = {};  // Numbers, or else the bits of pairs of a 16-bit type.
  DataType held_as_ = DataType::kUnset;
};

namespace run_internal {

// Stores word(i) as each word of the run, if it is made of words.
template <int kBytes, typename WordAt>
KW_HOST_DEVICE bool StoreWords(const RunRef& run, WordAt word) {
  auto* target = run.AsWords<kBytes>();
  if (target == nullptr) return false;
  RunRef::Words<kBytes> stored;
  ForRun<2 * kBytes>([&](int i) { stored.words[i] = word(i); });
  *target = stored;
  return true;
}

template <DataType kType>
KW_HOST_DEVICE bool StorePairs(const RunRef& run, const Run<float>& values) {
  return StoreWords<2>(run,
                       [&](int i) { return EncodePair<kType>(values[2 * i], values[2 * i + 1]); });
}

template <DataType kType>
KW_HOST_DEVICE bool StoreSaturatedBytes(const RunRef& run, const Run<float>& values) {
  return StoreWords<1>(run, [&](int i) {
    uint32_t word = 0;
    ForRun<4>([&](int byte) {
      word |= static_cast<uint32_t>(EncodeSaturated(kType, values[4 * i + byte])) << 8 * byte;
    });
    return word;
  });
}

KW_HOST_DEVICE bool StoreAtOnce(const RunRef& run, const Run<float>& values, Overflow overflow) {
  using enum DataType;
  if (overflow == Overflow::kSaturate) {
    if (run.type == kFp8E4M3) return StoreSaturatedBytes<kFp8E4M3>(run, values);
    return run.type == kInt8 && StoreSaturatedBytes<kInt8>(run, values);
  }
  if (run.type == kFloat16) return StorePairs<kFloat16>(run, values);
  if (run.type == kBFloat16) return StorePairs<kBFloat16>(run, values);
  return run.type == kFloat32 &&
         StoreWords<4>(run, [&](int i) { return std::bit_cast<uint32_t>(values[i]); });
}

}  // namespace run_internal

// Elements narrower than a byte are stored one by one, so their bytes must be this thread's own.
template <typename Real>
KW_HOST_DEVICE void StoreRun(const RunRef& run, const Run<Real>& values,
                             Overflow overflow = Overflow::kAsCast) {
  if constexpr (std::is_same_v<Real, float>) {
    if (run_internal::StoreAtOnce(run, values, overflow)) return;
  }
  ForRun([&](int i) {
    if (i < run.count)
      StoreAnyElement(run.data, run.type, run.first + i * run.stride, values[i], overflow);
  });
}

}  // namespace kernelwire
