#pragma once

// Integer types that files have and graphs lack. Token ids are often saved in them.

#include <array>
#include <string_view>

#include "base/data_type.h"

namespace kernelwire {

struct ExtraInteger {
  std::string_view name;
  std::string_view npy_code;
  std::string_view safetensors_name;
  bool is_signed;
  DataType stand_in;  // As wide, so that it can carry the bits.
};

inline constexpr auto kExtraIntegers = std::to_array<ExtraInteger>({
    {"int16", "i2", "I16", true, DataType::kFloat16},
    {"uint16", "u2", "U16", false, DataType::kFloat16},
    {"uint32", "u4", "U32", false, DataType::kInt32},
    {"uint64", "u8", "U64", false, DataType::kInt64},
});

// Null if none has that spelling.
constexpr const ExtraInteger* FindExtraInteger(std::string_view ExtraInteger::* format,
                                               std::string_view spelling) {
  for (const ExtraInteger& each : kExtraIntegers) {
    if (each.*format == spelling) return &each;
  }
  return nullptr;
}

}  // namespace kernelwire
