#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/common/fragment.h"
#include "kernels/common/rowwise/reductions.h"

namespace kernelwire {

// A contiguous row of fewer than 2^31 float32, float16 or bfloat16 logits. Unlike a StridedSpan it
// takes few registers, and a load takes few instructions.
class LogitRow {
 public:
  KW_HOST_DEVICE explicit LogitRow(const StridedSpan& row)
      : data_(static_cast<const char*>(row.data) + row.offset * (IsHalf(row.type) ? 2 : 4)),
        type_(row.type),
        length_(static_cast<uint32_t>(row.length)),
        length_in_vectors_(reinterpret_cast<uintptr_t>(data_) % 16 == 0
                               ? length_ / kFragmentSize * kFragmentSize
                               : 0) {}

  // A fragment as it lies in memory.
  using Words = std::array<uint32_t, kFragmentSize>;

  KW_HOST_DEVICE DataType type() const { return type_; }
  KW_HOST_DEVICE uint32_t length() const { return length_; }
  // How many logits lie in aligned whole fragments, from the first on.
  KW_HOST_DEVICE uint32_t length_in_vectors() const { return length_in_vectors_; }

  // `begin` is inside the row. A GPU thread does not wait for the load before Decode. The last
  // fragment is padded with -infinity.
  KW_HOST_DEVICE Words Fetch(uint32_t begin) const {
    const bool is_wide = type_ == DataType::kFloat32;
    if (begin < length_in_vectors_)
      return is_wide ? FetchVector<uint32_t>(begin) : FetchVector<uint16_t>(begin);
    return is_wide ? FetchEach<uint32_t>(data_, begin, length_, kFloat32Padding)
                   : FetchEach<uint16_t>(
                         data_, begin, length_,
                         type_ == DataType::kBFloat16 ? kBFloat16Padding : kFloat16Padding);
  }

  KW_HOST_DEVICE Fragment<float> Decode(const Words& words) const {
    if (type_ == DataType::kBFloat16) return Widen<DataType::kBFloat16>(words);
    if (type_ == DataType::kFloat16) return Widen<DataType::kFloat16>(words);
    return std::bit_cast<Fragment<float>>(words);
  }

  KW_HOST_DEVICE float At(uint32_t index) const {
    if (type_ == DataType::kFloat32) return static_cast<const float*>(data_)[index];
    return Decode({static_cast<const uint16_t*>(data_)[index]})[0];
  }

  // Move a fragment of float32 logits at an aligned address.
  KW_HOST_DEVICE static Words FetchFloats(const float* from) {
    Vector<float> vector;
    Vector<float>::Copy(&vector, from);
    return vector.words;
  }
  KW_HOST_DEVICE static void StoreFloats(const Fragment<float>& logits, float* to) {
    const auto vector = std::bit_cast<Vector<float>>(logits);
    Vector<float>::Copy(to, &vector);
  }

  // Calls visit(i, the largest in the fragment at begin + i * step) for each i below kCount, with
  // many loads in flight. A fragment past length_in_vectors() is skipped, or reads as -infinity.
  template <int kCount, typename Visit>
  KW_HOST_DEVICE void ReadMaxima(uint32_t begin, uint32_t step, Visit visit) const {
    using enum DataType;
    if (type_ == kBFloat16) return ReadMaximaAs<kBFloat16, kCount>(begin, step, visit);
    if (type_ == kFloat16) return ReadMaximaAs<kFloat16, kCount>(begin, step, visit);
    ReadMaximaAs<kFloat32, kCount>(begin, step, visit);
  }

 private:
  template <typename Code>
  using Vector = fragment_internal::Vector<sizeof(Code)>;

  static constexpr uint32_t kFloat32Padding = 0xFF800000;
  static constexpr uint32_t kBFloat16Padding = 0xFF80;
  static constexpr uint32_t kFloat16Padding = 0xFC00;

  template <DataType kType, int kCount, typename Visit>
  KW_HOST_DEVICE void ReadMaximaAs(uint32_t begin, uint32_t step, Visit visit) const {
    using Code = std::conditional_t<IsHalf(kType), uint16_t, uint32_t>;
    constexpr int kBatch = 128 / sizeof(Vector<Code>);
    constexpr uint32_t kPadding =
        kType == DataType::kFloat32
            ? kFloat32Padding
            : 0x10001 * (kType == DataType::kFloat16 ? kFloat16Padding : kBFloat16Padding);
    const uint32_t end = length_in_vectors_;
    ForEachIndex<kCount / kBatch>([&](int batch) {
      if (begin + batch * kBatch * step >= end) return;
      std::array<Vector<Code>, kBatch> vectors;
      ForEachIndex<kBatch>([&](int i) {
        const uint32_t first = begin + (batch * kBatch + i) * step;
        ForEachIndex<sizeof(Vector<Code>) / 4>(
            [&](int word) { vectors[i].words[word] = kPadding; });
        if (first < end) Vector<Code>::Copy(&vectors[i], static_cast<const Code*>(data_) + first);
      });
      ForEachIndex<kBatch>(
          [&](int i) { visit(batch * kBatch + i, LargestIn<kType>(vectors[i].words)); });
    });
  }

  // A GPU compares two 16-bit logits at a time.
  template <DataType kType, typename Codes>
  KW_HOST_DEVICE static float LargestIn(const Codes& words) {
    if constexpr (!IsHalf(kType)) {
      return LargestOf(std::bit_cast<Fragment<float>>(words));
    } else {
#ifdef __CUDA_ARCH__
      uint32_t pair = words[0];
      ForEachIndex<kFragmentSize / 2 - 1>([&](int i) {
        if constexpr (kType == DataType::kBFloat16) {
          asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(words[i + 1]));
        } else {
          asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(words[i + 1]));
        }
      });
      std::array<float, 2> two;
      DecodePair<kType>(pair, two[0], two[1]);
      return LargestOf(two);
#else
      return LargestOf(Widen<kType>(words));
#endif
    }
  }

  template <typename Code>
  KW_HOST_DEVICE Words FetchVector(uint32_t begin) const {
    Vector<Code> vector;
    Vector<Code>::Copy(&vector, static_cast<const Code*>(data_) + begin);
    Words words = {};
    ForEachIndex<sizeof(vector) / 4>([&](int i) { words[i] = vector.words[i]; });
    return words;
  }

  template <typename Code>
  KW_HOST_DEVICE_OUTLINED static Words FetchEach(const void* data, uint32_t begin, uint32_t length,
                                                 uint32_t padding) {
    constexpr int kPerWord = sizeof(uint32_t) / sizeof(Code);
    Words words = {};
    ForEachIndex([&](int i) {
      const uint32_t code =
          begin + i < length ? static_cast<const Code*>(data)[begin + i] : padding;
      words[i / kPerWord] |= code << i % kPerWord * 16;
    });
    return words;
  }

  template <DataType kType, typename Pairs>
  KW_HOST_DEVICE static Fragment<float> Widen(const Pairs& pairs) {
    Fragment<float> logits;
    ForEachIndex<kFragmentSize / 2>(
        [&](int i) { DecodePair<kType>(pairs[i], logits[2 * i], logits[2 * i + 1]); });
    return logits;
  }

  const void* data_;
  DataType type_;
  uint32_t length_;
  uint32_t length_in_vectors_;
};

}  // namespace kernelwire
