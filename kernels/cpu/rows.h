#pragma once

// Converts `count` evenly spaced elements of any type to or from contiguous numbers, in loops that
// vectorize.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "base/element.h"

namespace kernelwire::cpu {

// Calls body(type), with a compile-time constant for the types that are worth a loop of their own.
template <typename Body>
void WithCommonType(DataType type, Body body) {
  using enum DataType;
  const auto matches = [&]<DataType kType>() {
    if (type == kType) body(std::integral_constant<DataType, kType>());
    return type == kType;
  };
  [&]<DataType... kTypes>() {
    if (!(matches.template operator()<kTypes>() || ...)) body(type);
  }.template operator()<kFloat32, kFloat16, kBFloat16, kFloat64, kInt64, kBool, kFp8E4M3>();
}

template <typename Number>
void LoadRow(const void* data, DataType type, int64_t first, int64_t stride, int count,
             Number* to) {
  if (stride == 0) return void(std::fill_n(to, count, LoadElement<Number>(data, type, first)));
  WithCommonType(type, [=](auto known) {
    for (int i = 0; i < count; ++i) {
      [[clang::always_inline]] to[i] = LoadElement<Number>(data, known, first + i * stride);
    }
  });
}

template <typename Number>
void StoreRow(void* data, DataType type, int64_t first, int64_t stride, int count,
              const Number* from) {
  WithCommonType(type, [=](auto known) {
    for (int i = 0; i < count; ++i) {
      [[clang::always_inline]] StoreElement(data, known, first + i * stride, from[i]);
    }
  });
}

}  // namespace kernelwire::cpu
