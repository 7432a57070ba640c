#pragma once

// A warp's own ring of slices in shared memory. It fills it with cp.async, so it waits for no other
// warp, and its loads stay in flight while it multiplies.

#include <cstdint>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_desc.hpp>

#include "kernels/cuda/matmul/hopper/gemv/config.cuh"

namespace kernelwire::cuda::hopper::gemv {

inline constexpr int kStages = 2;

// A lane's part of a slice, by half and fragment.
template <typename Config>
struct LaneSlice {
  uint4 codes[2][kLaneFragments];
  // Each has its code in its lowest bits.
  uint32_t scales[2][Config::kLaneBlocks];
  uint32_t zero_points[2][Config::kLaneBlocks];
};

template <typename Config>
class Ring {
  static constexpr int kTables = Config::kIsQuantized + Config::kHasZeroPoints;
  static constexpr int kLineFragments = 8;

 public:
  struct Stage {
    // Fragments are permuted, so that those that are read together lie in different banks.
    CUTE_DEVICE uint4& At(uint32_t column, uint32_t fragment) {
      return codes[column][fragment ^ column % 2 ^ fragment / kLineFragments * 2];
    }

    uint4 codes[kColumns][kSliceFragments];
    // cp.async copies no less than a word, so these are the words that hold the lanes' entries.
    uint32_t words[std::max(kTables, 1)][2][Config::kLaneBlocks][kWarpSize];
  };
  using Stages = Stage[kStages];

  CUTE_DEVICE Ring(const Arguments& arguments, Stages& stages, int warp)
      : arguments_(arguments),
        layer_(arguments.layer),
        stages_(stages),
        next_(arguments.first[warp]) {}

  // Of the slice that Take will return.
  CUTE_DEVICE Cursor oldest() const { return pending_[0].cursor; }

  // Starts to load the warp's next slice, as one group of copies.
  CUTE_DEVICE void Fetch() {
    Pending pending = {next_};
    if (TileOf(next_.round) < layer_.tiles) {
      const TileColumns tile = layer_.ColumnsOf<kHalfColumns>(TileOf(next_.round));
      FetchCodes(tile);
      if constexpr (Config::kIsQuantized) {
        arguments_.tables_end_with_words ? FetchTables<true>(tile, pending)
                                         : FetchTables<false>(tile, pending);
      }
    }
    cute::cp_async_fence();
    for (int i = 1; i < kStages; ++i) pending_[i - 1] = pending_[i];
    pending_[kStages - 1] = pending;
    stage_ = (stage_ + 1) % kStages;

    next_.round += arguments_.step.round;
    next_.slice += arguments_.step.slice;
    if (next_.slice >= arguments_.slices)
      next_ = {next_.round + 1, next_.slice - arguments_.slices};
  }

  // Waits for the oldest slice. Fetch may then overwrite it.
  CUTE_DEVICE LaneSlice<Config> Take() const {
    cute::cp_async_wait<kStages - 1>();
    __syncwarp();
    Stage& stage = stages_[stage_];
    LaneSlice<Config> slice;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < kLaneFragments; ++i) {
        slice.codes[half][i] =
            stage.At(half * kHalfColumns + Lane() / 4, Lane() % 4 * kLaneFragments + i);
      }
      for (int i = 0; i < Config::kLaneBlocks; ++i) {
        const auto entry = [&](int table) {
          return __funnelshift_r(stage.words[table][half][i][Lane()], 0,
                                 pending_[0].shifts[table][half] >> 8 * i);
        };
        if constexpr (Config::kIsQuantized) slice.scales[half][i] = entry(0);
        if constexpr (Config::kHasZeroPoints) slice.zero_points[half][i] = entry(1);
      }
    }
    __syncwarp();
    return slice;
  }

 private:
  // A slice on its way.
  struct Pending {
    Cursor cursor;
    // By table and half, a byte for each entry: its first bit in its word.
    uint32_t shifts[2][2];
  };

  // Each copy takes a whole line of four columns. Past their end it writes zeros.
  CUTE_DEVICE void FetchCodes(const TileColumns& tile) const {
    const uint32_t fragment = Lane() % kLineFragments;
    const uint32_t byte = next_.slice * kSliceBytes + fragment * kFragmentBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Table& values = layer_.halves[i / 2].values;
      const uint32_t column = i % 2 * 4 + Lane() / kLineFragments;
      const uint8_t* from =
          values.data + byte + uint64_t{tile.first[i / 2] + column} * values.column_stride;
#pragma unroll
      for (int line = 0; line < kSliceFragments; line += kLineFragments) {
        uint4& to = stages_[stage_].At(i / 2 * kHalfColumns + column, line + fragment);
        // Each weight is read once, so it should not push anything else out of L2.
        asm volatile(
            "{ .reg .pred p; setp.ge.u32 p, %2, %3;"
            "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %4; }"
            :
            : "r"(cute::cast_smem_ptr_to_uint(&to)), "l"(from + line * kFragmentBytes),
              "r"(byte + line * kFragmentBytes), "r"(layer_.column_bytes),
              "l"(cute::TMA::CacheHintSm90::EVICT_FIRST)
            : "memory");
      }
    }
  }

  template <bool kWholeWords>
  CUTE_DEVICE void FetchTables(const TileColumns& tile, Pending& pending) const {
    if (layer_.scale_type != DataType::kUnset) FetchTable<0, kWholeWords>(tile, pending.shifts[0]);
    if constexpr (Config::kHasZeroPoints) FetchTable<1, kWholeWords>(tile, pending.shifts[1]);
  }

  // Of the scales, or the zero points, whose strides count nibbles. Without kWholeWords, a word
  // that holds one of the last entries may reach past the table.
  template <int kTable, bool kWholeWords>
  CUTE_DEVICE void FetchTable(const TileColumns& tile, uint32_t (&shifts)[2]) const {
    constexpr int kPerByte = kTable == 0 ? 1 : 2;
    const uint32_t entry_bytes = kTable == 0 ? arguments_.scale_bytes : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Table& table =
          kTable == 0 ? layer_.halves[half].scales : layer_.halves[half].zero_points;
      const int shift = BitsOf(Config::kWeightType) == 8 ? table.column_shift : 0;
      const uint32_t first = ((tile.first[half] + Lane() / 4) >> shift) * table.column_stride;
      const uint32_t last = (layer_.last_column >> shift) * table.column_stride +
                            ((layer_.column_bytes - 1) >> layer_.scale_shift) * table.block_stride;
#pragma unroll
      for (int i = 0; i < Config::kLaneBlocks; ++i) {
        const uint32_t byte =
            next_.slice * kSliceBytes + (Lane() % 4 * kLaneFragments + i) * kFragmentBytes;
        const uint32_t entry = first + (byte >> layer_.scale_shift) * table.block_stride;
        const auto address = reinterpret_cast<uintptr_t>(table.data) + entry / kPerByte;
        uint32_t& word = stages_[stage_].words[kTable][half][i][Lane()];
        const bool is_past_end = byte >= layer_.column_bytes;
        if (kWholeWords || is_past_end || last - entry >= 3 * kPerByte) {
          CopyWord(word, address, is_past_end);
        } else {
          CopyBytes(word, address, entry_bytes);
        }
        const uint32_t bit = static_cast<uint32_t>(address) * 8 + entry % kPerByte * 4;
        shifts[half] = i == 0 ? bit : __byte_perm(shifts[half], bit, 0x3210 + ((4 - i) << 4 * i));
      }
    }
  }

  // Starts to copy the word that holds this byte.
  CUTE_DEVICE static void CopyWord(uint32_t& word, uintptr_t address, bool writes_zeros) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }"
        :
        : "r"(cute::cast_smem_ptr_to_uint(&word)), "l"(address & ~uintptr_t{3}),
          "r"(uint32_t{writes_zeros})
        : "memory");
  }

  // Copies only these bytes of it, and waits for them.
  CUTE_DEVICE static void CopyBytes(uint32_t& word, uintptr_t address, uint32_t bytes) {
    auto* const to = reinterpret_cast<uint8_t*>(&word) + address % 4;
#pragma unroll 1
    for (uint32_t i = 0; i < bytes; ++i) to[i] = reinterpret_cast<const uint8_t*>(address)[i];
  }

  const Arguments& arguments_;
  const SkinnyArguments& layer_;
  Stages& stages_;
  Cursor next_;
  uint32_t stage_ = 0;
  Pending pending_[kStages] = {};  // Oldest first.
};

}  // namespace kernelwire::cuda::hopper::gemv
