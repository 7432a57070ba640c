#pragma once

// A table's part of a warp's ring. Scales and zero points travel with their weights, since a plain
// load of one would queue behind all the copies. cp.async copies no less than a word, so a lane
// copies the words that hold its chunk's entries.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/portable.h"
#include "kernels/common/fragment.h"
#include "kernels/cuda/matmul/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper::gemv {

// A table of scales or zero points. Its strides count bytes, or for INT4 nibbles.
struct Factors {
  DataType type = DataType::kUnset;
  int64_t blocks = 1;  // Along K. They are 32 or 64 weights, or else whole chunks.
  uint32_t block_stride = 0;
  uint64_t starts = 0;  // The bitwise or of its address and its other strides.
  uint64_t ends = 0;    // The bitwise or of the addresses of the bytes after its parts.
};

template <int kEntries, int kPerByte>
class FactorRing {
  static constexpr uint32_t kWord = 4 * kPerByte;
  static constexpr int kPlaceBits = std::countr_zero(kWord);
  static constexpr int kLaneBytes = (kEntries | 1) * 4;  // An odd stride spreads over the banks.

 public:
  static constexpr int kStageBytes = kWarpSize * kLaneBytes;
  static constexpr int kMaxStages = 32 / kPlaceBits;

  static FactorLayout LayoutOf(const Factors& table, int column_bytes) {
    if (table.type == DataType::kUnset) return {.plain_steps = UINT32_MAX};
    const auto block_fragments = CeilDiv(column_bytes / kFragmentBytes, table.blocks);
    const uint32_t stride = table.blocks > 1 ? table.block_stride : 0;
    const uint32_t size = std::max(BitsOf(table.type) / 8, 1);
    FactorLayout layout = {
        .type = table.type,
        .block_reciprocal = static_cast<uint32_t>(CeilDiv(int64_t{1} << 31, block_fragments)),
        .block_stride = stride,
        .span = static_cast<uint32_t>((table.blocks - 1) * stride + size),
        .ends_inside_word = table.ends % 4 != 0};
    for (int i = 0; i < kEntries; ++i)
      layout.entry_offsets[i] = i * kChunkFragments / kEntries / block_fragments * stride;

    // The words from a chunk's first entry to its last, if the first lies as late in its word as
    // the strides allow. Entries that are further apart get a word each.
    const uint64_t chunk_stride = stride * CeilDiv(kChunkFragments, block_fragments);
    const uint32_t alignment = 1 << std::countr_zero(table.starts | chunk_stride | kWord);
    const int64_t words =
        (int64_t{kWord - alignment} + layout.entry_offsets[kEntries - 1]) / kWord + 1;
    const bool are_adjacent = words <= kEntries;
    layout.words = are_adjacent ? words : kEntries;
    layout.place_mask = are_adjacent ? ~0U : kWord - 1;
    for (int i = 0; i < kEntries; ++i)
      layout.word_offsets[i] = are_adjacent ? i * kWord : layout.entry_offsets[i];

    if (are_adjacent && layout.span >= words * kWord) {
      // The blocks from which so many words stay within the span.
      const int64_t blocks =
          stride == 0 ? table.blocks : (layout.span - words * kWord) / stride + 1;
      layout.plain_steps = blocks * block_fragments / (4 * kChunkFragments);
    }
    return layout;
  }

  // To the column whose first entry is at `address`, which counts like the strides.
  CUTE_DEVICE void Seek(uint64_t address) {
    words_ = address / kWord * 4;
    first_ = address % kWord;
  }

  // Comes before the copies of each step, and in their place after the last. Returns the offset of
  // the chunk's first entry.
  CUTE_DEVICE uint32_t Advance(const FactorLayout& layout, uint32_t chunk) {
    const uint32_t block = __umulhi(2 * kChunkFragments * chunk, layout.block_reciprocal);
    const uint32_t offset = first_ + block * layout.block_stride;
    places_ = __funnelshift_r(places_, offset, kPlaceBits);
    return offset;
  }

  // Starts to copy a plain step's entries to the stage's part at `to`, without a branch.
  CUTE_DEVICE void CopyPlain(const FactorLayout& layout, uint32_t offset, uint32_t to,
                             bool wanted) const {
    const uint64_t from = words_ + offset / kWord * 4;
    const uint32_t words = wanted ? layout.words : 0;
    ForEachIndex<kEntries>([&](int i) {
      asm volatile(
          "{ .reg .pred p; setp.gt.u32 p, %2, %3;"
          "  @p cp.async.ca.shared.global.L2::128B [%0], [%1], 4; }"
          :
          : "r"(to + Lane() * kLaneBytes + 4 * i), "l"(from + 4 * i), "r"(words), "r"(i)
          : "memory");
    });
  }

  // The same for any step. Nothing past the column's last entry is read, and zeros take its place.
  CUTE_DEVICE void Copy(const FactorLayout& layout, uint32_t offset, uint32_t to) const {
    const uint32_t end = (first_ + layout.span + kPerByte - 1) / kPerByte;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      if (i >= layout.words) break;
      const uint32_t byte = (i == 0 ? offset : offset + layout.word_offsets[i]) / kWord * 4;
      const uint32_t size = min(max(end, byte) - byte, 4U);
      const uint64_t from = words_ + (size == 0 ? 0 : byte);
      if (layout.ends_inside_word && size < 4) [[unlikely]] {
        CopyBytes(from, size, to + Lane() * kLaneBytes + 4 * i);
      } else {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;"
                     :
                     : "r"(to + Lane() * kLaneBytes + 4 * i), "l"(from), "r"(size)
                     : "memory");
      }
    }
  }

  // The codes of the oldest of `stages` chunks. Each starts at the lowest bit, and others may
  // follow.
  template <int kBytes>
  CUTE_DEVICE void Take(const FactorLayout& layout, uint32_t stages, uint32_t from,
                        uint32_t (&codes)[kEntries]) const {
    const uint32_t first = (places_ >> (32 - stages * kPlaceBits)) % kWord;
    ForEachIndex<kEntries>([&](int i) {
      const uint32_t place = i == 0 ? first
                                    : ((first + layout.entry_offsets[i]) & layout.place_mask) |
                                          (i * kWord & ~layout.place_mask);
      const uint32_t address = from + Lane() * kLaneBytes + place / kPerByte;
      asm volatile("ld.shared.u%2 %0, [%1];"
                   : "=r"(codes[i])
                   : "r"(address), "n"(8 * kBytes)
                   : "memory");
      codes[i] >>= place % kPerByte * 4;
    });
  }

 private:
  // A copy that fills with zeros still accesses its whole word, which here could leave the table.
  CUTE_DEVICE static void CopyBytes(uint64_t from, uint32_t size, uint32_t to) {
    uint32_t word = 0;
    ForEachIndex<3>([&](uint32_t i) {
      if (i < size) word |= FetchBytes<1>(reinterpret_cast<const uint8_t*>(from) + i) << 8 * i;
    });
    asm volatile("st.shared.u32 [%0], %1;" : : "r"(to), "r"(word) : "memory");
  }

  uint64_t words_ = 0;   // The address of the one with the column's first entry,
  uint32_t first_ = 0;   // and that entry's place in it.
  uint32_t places_ = 0;  // The same for each chunk in the ring, the newest in the highest bits.
};

}  // namespace kernelwire::cuda::hopper::gemv
