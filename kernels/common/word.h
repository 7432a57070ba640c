#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/common/elementwise/element_space.h"

namespace kernelwire {

// Adjacent elements of a whole-byte type that are copied with one vectorized load and store.
struct Word {
  // The longest word in which the first input of `space` can be copied to its output. Every word
  // has one element of each other input, and stays aligned when the first input is moved by
  // multiples of `step` elements. `max_bytes` is a power of two.
  static Word WidestIn(const ElementSpace& space, int max_bytes, int64_t step = 0);

  // On a GPU, a large copy is faster with several loads in flight in each thread. This makes Copy
  // take the same word from each of a few equal parts of a row, and leaves `space` the first part.
  void RepeatAlong(ElementSpace& space);

  // Offsets are in elements.
  KW_HOST_DEVICE void Copy(const void* from, int64_t from_offset, void* to,
                           int64_t to_offset) const {
    from = static_cast<const char*>(from) + from_offset * element_bytes;
    to = static_cast<char*>(to) + to_offset * element_bytes;
#ifdef __CUDA_ARCH__
    const auto copy = [=, this]<typename Bits>(Bits) {
      if (repeats == 1) {
        *static_cast<Bits*>(to) = *static_cast<const Bits*>(from);
      } else if constexpr (sizeof(Bits) == kRepeatedBytes) {
        Bits words[kMaxRepeats];
#pragma unroll
        for (int i = 0; i < kMaxRepeats; ++i) {
          if (i < repeats) words[i] = static_cast<const Bits*>(from)[i * distance];
        }
#pragma unroll
        for (int i = 0; i < kMaxRepeats; ++i) {
          if (i < repeats) static_cast<Bits*>(to)[i * distance] = words[i];
        }
      }
    };
    switch (elements * element_bytes) {
      case 1:
        return copy(uint8_t{});
      case 2:
        return copy(uint16_t{});
      case 4:
        return copy(uint32_t{});
      case 8:
        return copy(uint64_t{});
      default:
        return copy(uint4{});
    }
#else
    const int64_t bytes = int64_t{elements} * element_bytes;
    for (int i = 0; i < repeats; ++i) {
      std::memcpy(static_cast<char*>(to) + i * distance * bytes,
                  static_cast<const char*>(from) + i * distance * bytes, bytes);
    }
#endif
  }

  int elements = 1;
  int element_bytes = 0;
  int repeats = 1;
  int64_t distance = 0;  // Between repeats, in words.

  static constexpr int kMaxRepeats = 4;
  static constexpr int kRepeatedBytes = 16;
};

inline void Word::RepeatAlong(ElementSpace& space) {
  constexpr int64_t kManyWords = 1 << 19;
  constexpr int kLeastDistance = 4;
  if (elements * element_bytes != kRepeatedBytes || space.volume / elements < kManyWords) return;
  const int64_t words = space.dims[0] / elements;
  repeats = kMaxRepeats;
  while (repeats > 1 && words % (int64_t{repeats} * kLeastDistance) != 0) --repeats;
  distance = words / repeats;
  space.dims[0] /= repeats;
  space.volume /= repeats;
}

inline Word Word::WidestIn(const ElementSpace& space, int max_bytes, int64_t step) {
  const ElementSpace::Operand& input = space.inputs[0];
  const int element_bytes = BitsOf(input.type) / 8;
  bool is_contiguous = input.strides[0] == 1 && space.output.strides[0] == 1;
  for (int i = 1; i < space.input_count; ++i) is_contiguous &= space.inputs[i].strides[0] == 0;
  if (!is_contiguous) return {.element_bytes = element_bytes};

  // The lowest bit that any of these has is the largest power of two that divides them all.
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(input.data) | reinterpret_cast<uintptr_t>(space.output.data);
  uint64_t counts = (addresses | max_bytes) / element_bytes | space.dims[0] | step;
  for (int axis = 1; axis < space.rank; ++axis)
    counts |= input.strides[axis] | space.output.strides[axis];
  return {.elements = static_cast<int>(counts & -counts), .element_bytes = element_bytes};
}

}  // namespace kernelwire
