#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/common/matmul.h"
#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/rows.h"

namespace kernelwire::cpu {

// The elements [begin, begin + count) of an axis.
struct Range {
  Range(int64_t begin, int64_t most, int64_t size)
      : begin(begin), count(std::min(most, size - begin)) {}

  int64_t begin;
  int64_t count;
};

// Hands Gemm the tiles of one operand: in place if it can read them, or else dequantized.
template <typename Number>
class TileReader {
 public:
  TileReader(DataType values_type, DataType number_type)
      : holds_numbers_(values_type == number_type) {
    if (BitsOf(values_type) > 8) return;
    code_values_.resize(size_t{1} << BitsOf(values_type));
    for (size_t code = 0; code < code_values_.size(); ++code) {
      code_values_[code] = Decode<Number>(values_type, code);
    }
  }

  // The result lasts until the next call.
  GemmInput<Number> Read(const ScaledMatrix& matrix, Range rows, Range columns) {
    const Matrix& values = matrix.values;
    const int64_t row_stride = values.rows.stride;
    const int64_t column_stride = values.columns.stride;
    if (holds_numbers_ && !matrix.scale.present() && !matrix.zero_point.present() &&
        IsGemmLayout(rows.count, columns.count, row_stride, column_stride)) {
      const Number* first = static_cast<const Number*>(values.data) + values.offset;
      return {first + rows.begin * row_stride + columns.begin * column_stride, row_stride,
              column_stride};
    }
    if (column_stride == 1) return Widen(matrix, rows, columns);
    const GemmInput<Number> transposed = Widen(matrix.Transposed(), columns, rows);
    return {transposed.data, transposed.column_stride, transposed.row_stride};
  }

 private:
  GemmInput<Number> Widen(const ScaledMatrix& matrix, Range lines, Range along) {
    const int64_t stride = RoundUp(along.count, kFragmentSize);
    tile_.resize(std::max<size_t>(tile_.size(), lines.count * stride));
    for (int64_t i = 0; i < lines.count; ++i) {
      const int64_t line = lines.begin + i;
      Number* to = &tile_[i * stride];
      LoadValues(matrix.values.Row(line).Slice(along.begin, along.count), to);
      if (matrix.zero_point.present()) {
        Combine(matrix.zero_point.Row(line), along, to,
                [](Number& value, Number zero) { value -= static_cast<Wrapping<Number>>(zero); });
      }
      if (matrix.scale.present()) {
        Combine(matrix.scale.Row(line), along, to,
                [](Number& value, Number scale) { value *= scale; });
      }
    }
    return {tile_.data(), stride, 1};
  }

  void LoadValues(const StridedSpan& from, Number* to) const {
    if (code_values_.empty()) return Convert(from, to);
    // LoadCode depends only on a type's width, and is a few instructions when that is a constant.
    if (BitsOf(from.type) == 8) return LookUp<DataType::kUint8>(from, to);
    if (BitsOf(from.type) == 6) return LookUp<DataType::kFp6E2M3>(from, to);
    if (from.stride != 1 || from.offset % 2 != 0 || from.length % 2 != 0) {
      return LookUp<DataType::kInt4>(from, to);
    }
    const uint8_t* pairs = static_cast<const uint8_t*>(from.data) + from.offset / 2;
    for (int64_t i = 0; i < from.length / 2; ++i) {
      const uint8_t pair = pairs[i];
      to[2 * i] = code_values_[pair & 0xF];
      to[2 * i + 1] = code_values_[pair >> 4];
    }
  }

  template <DataType kWidth>
  void LookUp(StridedSpan from, Number* to) const {
    for (int64_t i = 0; i < from.length; ++i) {
      to[i] = code_values_[LoadCode(from.data, kWidth, from.offset + i * from.stride)];
    }
  }

  static void Convert(const StridedSpan& from, Number* to) {
    LoadRow(from.data, from.type, from.offset, from.stride, static_cast<int>(from.length), to);
  }

  // Calls update(value, term) for a line's values and their scales or zero points.
  template <typename Update>
  void Combine(const StridedSpan& terms, Range along, Number* values, Update update) {
    if (terms.repeat == 1) {
      terms_.resize(along.count);
      Convert(terms.Slice(along.begin, along.count), terms_.data());
      for (int64_t i = 0; i < along.count; ++i) update(values[i], terms_[i]);
      return;
    }
    for (int64_t block = along.begin / terms.repeat, i = 0; i < along.count; ++block) {
      const int64_t end = std::min((block + 1) * terms.repeat - along.begin, along.count);
      const auto term =
          LoadElement<Number>(terms.data, terms.type, terms.offset + block * terms.stride);
      for (; i < end; ++i) update(values[i], term);
    }
  }

  bool holds_numbers_;
  std::vector<Number> code_values_;  // What each code stands for, in a type of up to 8 bits.
  std::vector<Number> terms_;
  std::vector<Number> tile_;
};

}  // namespace kernelwire::cpu
