#pragma once

// Reads and writes equally spaced elements of any type, eight at a time. Contiguous float32,
// float16 and bfloat16 move as vectors; all else takes a call per pack, so kernels need no
// instantiation per type.

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/element.h"
#include "kernels/common/half_pair.h"

namespace kernelwire {

inline constexpr int kPackSize = 8;

template <typename Number>
using Pack = std::array<Number, kPackSize>;

// Integers wrap around, as unsigned ones do.
template <typename Number>
using Wrapping = std::conditional_t<std::is_integral_v<Number>, uint64_t, Number>;

// Whether float32 would lose bits of some values of `type`.
constexpr bool ExceedsFloat32(DataType type) {
  return BitsOf(type) >= 32 && type != DataType::kFloat32;
}

// Element i is at data[offset + i / repeat * stride]. Threads may write different elements at once
// unless they are narrower than a byte.
struct Strip {
  void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t offset = 0;
  int64_t stride = 1;
  int64_t repeat = 1;
  int64_t length = 0;

  // How many elements of the pack that starts at `begin` exist.
  KW_HOST_DEVICE int CountFrom(int64_t begin) const {
    return length - begin < kPackSize ? static_cast<int>(length - begin) : kPackSize;
  }

  // For a strip without repeats.
  KW_HOST_DEVICE Strip Slice(int64_t begin, int64_t count) const {
    return {data, type, offset + begin * stride, stride, 1, count};
  }

  template <typename Number>
  KW_HOST_DEVICE Number Load(int64_t index) const {
    return LoadAt<Number>(data, type, offset + (repeat == 1 ? index : index / repeat) * stride);
  }

  template <typename Number>
  KW_HOST_DEVICE void Store(int64_t index, Number value) const {
    StoreAt(data, type, offset + index * stride, value);
  }

  // For begin < length. Elements past the end read as 0.
  template <typename Number>
  KW_HOST_DEVICE Pack<Number> LoadPack(int64_t begin) const {
    if constexpr (kMovesVectors<Number>) {
      if (HasVectorAt(begin)) {
        if (type == DataType::kFloat32) return LoadVector<DataType::kFloat32, Number>(begin);
        if (type == DataType::kFloat16) return LoadVector<DataType::kFloat16, Number>(begin);
        return LoadVector<DataType::kBFloat16, Number>(begin);
      }
    }
    return LoadEach<Number>(*this, begin);
  }

  // For begin < length. Elements past the end are dropped.
  template <typename Number>
  KW_HOST_DEVICE void StorePack(int64_t begin, const Pack<Number>& pack) const {
    if constexpr (kMovesVectors<Number>) {
      if (HasVectorAt(begin)) {
        if (type == DataType::kFloat32) return StoreVector<DataType::kFloat32>(begin, pack);
        if (type == DataType::kFloat16) return StoreVector<DataType::kFloat16>(begin, pack);
        return StoreVector<DataType::kBFloat16>(begin, pack);
      }
    }
    StoreEach(*this, begin, pack);
  }

 private:
  // Only a GPU needs its vectors aligned, and it computes in double too rarely to repay the code.
#ifdef __CUDA_ARCH__
  using Chunk = uint4;
  template <typename Number>
  static constexpr bool kMovesVectors = std::is_same_v<Number, float>;
#else
  using Chunk = std::array<uint8_t, 16>;
  template <typename Number>
  static constexpr bool kMovesVectors = std::is_floating_point_v<Number>;
#endif

  // A pack as it lies in memory.
  template <DataType kType>
  using Words = std::array<uint32_t, kPackSize * BitsOf(kType) / 32>;

  KW_HOST_DEVICE Chunk* ChunkAt(int64_t index) const {
    const int bytes = type == DataType::kFloat32 ? 4 : 2;
    return reinterpret_cast<Chunk*>(static_cast<uint8_t*>(data) + (offset + index) * bytes);
  }

  KW_HOST_DEVICE bool HasVectorAt(int64_t begin) const {
    return type >= DataType::kFloat32 && type <= DataType::kBFloat16 && stride == 1 &&
           repeat == 1 && begin + kPackSize <= length &&
           reinterpret_cast<uintptr_t>(ChunkAt(begin)) % alignof(Chunk) == 0;
  }

  template <DataType kType, typename Real>
  KW_HOST_DEVICE Pack<Real> LoadVector(int64_t begin) const {
    Words<kType> words;
    for (size_t i = 0; i < words.size(); i += 4) {
      const Chunk chunk = ChunkAt(begin)[i / 4];
      std::memcpy(&words[i], &chunk, sizeof(chunk));
    }
    Pack<Real> pack;
    for (size_t i = 0; i < words.size(); ++i) {
      if constexpr (IsHalf(kType)) {
        float low = 0;
        float high = 0;
        DecodePair<kType>(words[i], low, high);
        pack[2 * i] = low;
        pack[2 * i + 1] = high;
      } else {
        pack[i] = std::bit_cast<float>(words[i]);
      }
    }
    return pack;
  }

  template <DataType kType, typename Real>
  KW_HOST_DEVICE void StoreVector(int64_t begin, const Pack<Real>& pack) const {
    Words<kType> words;
    for (size_t i = 0; i < words.size(); ++i) {
      if constexpr (!IsHalf(kType)) {
        words[i] = std::bit_cast<uint32_t>(static_cast<float>(pack[i]));
      } else if constexpr (std::is_same_v<Real, float>) {
        words[i] = EncodePair<kType>(pack[2 * i], pack[2 * i + 1]);
      } else {
        words[i] = Encode(kType, pack[2 * i]) | Encode(kType, pack[2 * i + 1]) << 16;
      }
    }
    for (size_t i = 0; i < words.size(); i += 4) {
      Chunk chunk;
      std::memcpy(&chunk, &words[i], sizeof(chunk));
      ChunkAt(begin)[i / 4] = chunk;
    }
  }

  template <typename Number>
  KW_HOST_DEVICE_OUTLINED static Number LoadAt(const void* data, DataType type, int64_t index) {
    return LoadElement<Number>(data, type, index);
  }

  template <typename Number>
  KW_HOST_DEVICE_OUTLINED static void StoreAt(void* data, DataType type, int64_t index,
                                              Number value) {
    StoreElement(data, type, index, value);
  }

  template <typename Number>
  KW_HOST_DEVICE_OUTLINED static Pack<Number> LoadEach(Strip strip, int64_t begin) {
    const int count = strip.CountFrom(begin);
    const bool all_alike =
        strip.stride == 0 || (strip.repeat > 1 && begin % strip.repeat + count <= strip.repeat);
    Pack<Number> pack = {strip.Load<Number>(begin)};
    for (int i = 1; i < count; ++i) pack[i] = all_alike ? pack[0] : strip.Load<Number>(begin + i);
    return pack;
  }

  template <typename Number>
  KW_HOST_DEVICE_OUTLINED static void StoreEach(Strip strip, int64_t begin, Pack<Number> pack) {
    for (int i = 0; i < strip.CountFrom(begin); ++i) strip.Store(begin + i, pack[i]);
  }
};

}  // namespace kernelwire
