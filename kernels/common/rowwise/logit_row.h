#pragma once

#include <bit>
#include <cstdint>

#include "kernels/common/fragment.h"

namespace kernelwire {

// A contiguous row of fewer than 2^31 float32, float16 or bfloat16 logits. Unlike a StridedSpan it
// takes few registers and calls nothing, so that a kernel can give it 1,024 threads.
class LogitRow {
 public:
  KW_HOST_DEVICE explicit LogitRow(const StridedSpan& row)
      : data_(static_cast<const char*>(row.data) + row.offset * (IsHalf(row.type) ? 2 : 4)),
        type_(row.type),
        length_(static_cast<uint32_t>(row.length)) {}

  KW_HOST_DEVICE DataType type() const { return type_; }
  KW_HOST_DEVICE uint32_t length() const { return length_; }

  // Logits past the end read as -infinity.
  KW_HOST_DEVICE Fragment<float> Load(uint32_t begin) const {
    if (type_ == DataType::kFloat32)
      return std::bit_cast<Fragment<float>>(LoadWords<uint32_t>(begin, 0xFF800000).words);

    const bool is_bfloat16 = type_ == DataType::kBFloat16;
    const auto pairs = LoadWords<uint16_t>(begin, is_bfloat16 ? 0xFF80 : 0xFC00).words;
    return is_bfloat16 ? Widen<DataType::kBFloat16>(pairs) : Widen<DataType::kFloat16>(pairs);
  }

 private:
  template <typename Code>
  using Vector = fragment_internal::Vector<sizeof(Code)>;

  template <typename Code>
  KW_HOST_DEVICE Vector<Code> LoadWords(uint32_t begin, uint32_t padding) const {
    const Code* codes = static_cast<const Code*>(data_) + begin;
    const uint32_t left = length_ - begin;
    Vector<Code> vector = {};
    if (left >= kFragmentSize && reinterpret_cast<uintptr_t>(codes) % alignof(Vector<Code>) == 0) {
      Vector<Code>::Copy(&vector, codes);
      return vector;
    }
    constexpr int kPerWord = sizeof(uint32_t) / sizeof(Code);
    ForEachIndex([&](int i) {
      const uint32_t code = static_cast<uint32_t>(i) < left ? codes[i] : padding;
      vector.words[i / kPerWord] |= code << i % kPerWord * 16;
    });
    return vector;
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
};

}  // namespace kernelwire
