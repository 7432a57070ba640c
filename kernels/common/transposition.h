#pragma once

// Transposes matrices in place, through scratch memory that may be far smaller than they are.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/portable.h"
#include "kernels/common/indexing/extent.h"
#include "kernels/common/matrices.h"

namespace kernelwire {

// Copies a box of units between scratch memory, where they are contiguous, and a matrix. A unit is
// a nibble or a power of two of bytes, and an item is a unit or a byte, whichever is larger.
struct BoxCopy {
  static constexpr int kMaxUnitBits = 128;

  int64_t items() const { return units * unit_bits / std::max(unit_bits, 8); }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    switch (unit_bits) {
      case 4:
        scratch[item] = Nibble(2 * item) | Nibble(2 * item + 1) << 4;
        return;
      case 8:
        return Move<1>(item);
      case 16:
        return Move<2>(item);
      case 32:
        return Move<4>(item);
      case 64:
        return Move<8>(item);
      default:
        return Move<16>(item);
    }
  }

  KW_HOST_DEVICE int64_t Locate(int64_t unit) const {
    auto rest = static_cast<uint32_t>(unit);
    int64_t offset = 0;
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      offset += sizes[axis].Take(rest) * strides[axis];
    return offset + rest * strides.back();
  }

  KW_HOST_DEVICE std::byte Nibble(int64_t unit) const {
    const int64_t offset = Locate(unit);
    return matrix[offset >> 1] >> 4 * (offset & 1) & std::byte{0xF};
  }

  template <int kBytes>
  KW_HOST_DEVICE void Move(int64_t unit) const {
    struct alignas(kBytes) Unit {
      std::array<std::byte, kBytes> bytes;
    };
    Unit& near = reinterpret_cast<Unit*>(scratch)[unit];
    Unit& far = reinterpret_cast<Unit*>(matrix)[Locate(unit)];
    (fills_scratch ? near : far) = fills_scratch ? far : near;
  }

  std::byte* scratch = nullptr;
  std::byte* matrix = nullptr;
  bool fills_scratch = true;  // Nibbles go only this way.
  int unit_bits = 8;
  int64_t units = 0;
  // Innermost first, in units. The outermost size follows from the others.
  std::array<Extent, 3> sizes;
  std::array<int64_t, 4> strides = {};
};

// A matrix that is larger than the scratch is cut into P panels of r rows and Q of c columns, each
// of which fits. Three transpositions then take [P][r][Q][c] to [Q][c][P][r]: of each panel of
// rows, of the P x Q tiles, and within each panel of columns.
class InPlaceTransposition {
 public:
  static constexpr int64_t kScratchBytes = int64_t{16} << 20;

  // Nothing if the sides have no such factors, which then also holds for the way back.
  static std::optional<InPlaceTransposition> Of(const Matrices& shape,
                                                int64_t scratch_bytes = kScratchBytes) {
    const int64_t r = PanelLines(shape, scratch_bytes);
    const int64_t c = PanelLines(shape.Transposed(), scratch_bytes);
    if (r == 0 || c == 0) return std::nullopt;
    const auto [batch, rows, columns, bits] = shape;
    if (rows / r * (columns / c) * BoxCopy::kMaxUnitBits > 8 * scratch_bytes) return std::nullopt;
    return InPlaceTransposition({{{batch * rows / r, r, columns, bits},
                                  {batch, rows / r, columns / c, c * r * bits},
                                  {batch * columns / c, rows / r, c, r * bits}}},
                                scratch_bytes);
  }

  // Calls run(copy) for each BoxCopy, in the order in which they must take effect. The scratch is
  // 16-byte aligned.
  template <typename Run>
  void ForEachCopy(std::byte* data, std::byte* scratch, Run run) const {
    for (const Matrices& stage : stages_) {
      if (stage.rows == 1 || stage.columns == 1) continue;
      // Elements too large to fit all together move a slice of each at a time.
      const int64_t room_bits = 8 * scratch_bytes_ / (stage.rows * stage.columns);
      const int64_t slice_bits = room_bits >= stage.element_bits
                                     ? stage.element_bits
                                     : room_bits / BoxCopy::kMaxUnitBits * BoxCopy::kMaxUnitBits;
      const int64_t matrix_bytes = stage.size_bytes() / stage.batch;
      Matrices part = stage;
      for (int64_t first = 0; first < stage.batch; first += part.batch) {
        part.batch = std::min(room_bits / slice_bits, stage.batch - first);
        for (int64_t bit = 0; bit < stage.element_bits; bit += slice_bits) {
          const int64_t width_bits = std::min(slice_bits, stage.element_bits - bit);
          for (const BoxCopy& copy :
               Copies(part, width_bits, data + first * matrix_bytes + bit / 8, scratch)) {
            run(copy);
          }
        }
      }
    }
  }

 private:
  InPlaceTransposition(const std::array<Matrices, 3>& stages, int64_t scratch_bytes)
      : stages_(stages), scratch_bytes_(scratch_bytes) {}

  // All the rows if they fit the scratch, or else the most that do and divide them evenly, or 0.
  static int64_t PanelLines(const Matrices& shape, int64_t scratch_bytes) {
    const int64_t row_bits = shape.columns * shape.element_bits;
    int64_t lines = 8 * scratch_bytes / row_bits;
    if (lines >= shape.rows) return shape.rows * row_bits % 8 == 0 ? shape.rows : 0;
    constexpr int64_t kMostLines =
        2048;  // It keeps the search short, and larger tiles gain nothing.
    lines = std::min(lines, kMostLines);
    while (lines > 0 && (shape.rows % lines != 0 || lines * shape.element_bits % 8 != 0)) --lines;
    return lines;
  }

  // Transposes the first `width_bits` of each element into the scratch, and copies them back.
  static std::array<BoxCopy, 2> Copies(const Matrices& shape, int64_t width_bits, std::byte* data,
                                       std::byte* scratch) {
    const auto box = [&](const Matrices& of, int64_t width, bool fills_scratch) {
      const uint64_t multiples = 8 * reinterpret_cast<uintptr_t>(data) | of.element_bits | width;
      const int unit_bits = 1 << std::countr_zero(multiples | BoxCopy::kMaxUnitBits);
      const int64_t element = of.element_bits / unit_bits;
      return BoxCopy{.scratch = scratch,
                     .matrix = data,
                     .fills_scratch = fills_scratch,
                     .unit_bits = unit_bits,
                     .units = of.batch * of.rows * of.columns * width / unit_bits,
                     .sizes = {Extent(width / unit_bits), Extent(of.rows), Extent(of.columns)},
                     .strides = {1, of.columns * element, element, of.rows * of.columns * element}};
    };
    const int64_t count = shape.batch * shape.rows * shape.columns;
    const int64_t all_bits = count * shape.element_bits;
    return {box(shape, width_bits, true),
            width_bits == shape.element_bits
                ? box({.element_bits = all_bits}, all_bits, false)
                : box({.batch = count, .element_bits = shape.element_bits}, width_bits, false)};
  }

  std::array<Matrices, 3> stages_;
  int64_t scratch_bytes_;
};

}  // namespace kernelwire
