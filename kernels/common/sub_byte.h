#pragma once

// How concurrent threads write a contiguous tensor whose elements may share bytes.

#include <cstdint>

#include "base/element.h"

namespace kernelwire {

// Zeroes the last byte of `volume` contiguous elements, to clear the padding bits after them.
KW_HOST_DEVICE void ClearLastByte(void* data, DataType type, int64_t volume) {
  if (IsSubByte(type) && volume > 0) static_cast<uint8_t*>(data)[BytesOf(type, volume) - 1] = 0;
}

// A group is consecutive elements that fill whole bytes, so one thread can write them without a
// race.
KW_HOST_DEVICE constexpr int GroupElements(DataType type) { return IsSubByte(type) ? 4 : 1; }

// Calls store(index) for each element of group number `group` of a tensor.
template <typename Store>
KW_HOST_DEVICE void WriteGroup(void* data, DataType type, int64_t volume, int64_t group,
                               Store store) {
  const int64_t first = group * GroupElements(type);
  int64_t end = first + GroupElements(type);
  if (end >= volume) {
    end = volume;
    ClearLastByte(data, type, volume);
  }
  for (int64_t index = first; index < end; ++index) store(index);
}

}  // namespace kernelwire
