#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/hopper/latent/shared.cuh"
#include "kernels/cuda/attention/hopper/latent/work_list.cuh"
#include "kernels/cuda/hopper/widen_pair.cuh"

namespace kernelwire::cuda::hopper::latent {

// The warpgroup that fills the ring. Rows are so long that gathering them with cp.async takes few
// instructions, and serves any page size and any strides. A thread copies 16 bytes of each panel of
// three rows. Padding, keys outside the item's range and pages outside the pool become zeros.
template <DataType kType, bool kFp8Cache>
class Loader {
 public:
  CUTE_DEVICE Loader(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), params_(arguments.params), shared_(shared) {}

  CUTE_DEVICE void Load(const Segment& segment) {
    const WorkItem& item = segment.item;
    const int query_rows = QueryStages(arguments_, item) * Stage::kRows;
#pragma unroll 1
    for (int row = FirstRow(); row < query_rows; row += Stage::kRows)
      Fill(LocateQueries(item, row));
    const Keys keys{Uniform(item.batch), Uniform(item.sequence.kv_begin), Uniform(item.keys.end)};
    int key = Uniform(segment.first_key());
    if constexpr (kFp8Cache) {
      LoadFp8(keys, key, segment.blocks);
    } else {
#pragma unroll 1
      for (int block = 0; block < segment.blocks; ++block, key += Stage::kRows) {
        Fill(LocateKeys(keys, key + FirstRow()));
      }
    }
  }

 private:
  static constexpr int kThreadsPerRow = Stage::kPanelRowUnits;
  static constexpr int kRowsPerPass = kWarpgroupThreads / kThreadsPerRow;
  static constexpr int kPasses = kLatentBlockKeys / kRowsPerPass;

  using Rows = std::array<const std::byte*, kPasses>;  // Null for zeros.

  // What it keeps of an item from block to block, in uniform registers.
  struct Keys {
    int batch;
    int first_row;
    int end;
  };

  CUTE_DEVICE static int Thread() { return OpaqueThread() % kWarpgroupThreads; }
  CUTE_DEVICE static int Unit() { return Thread() % kThreadsPerRow; }
  CUTE_DEVICE static int FirstRow() { return Thread() / kThreadsPerRow; }

  CUTE_DEVICE Rows LocateQueries(const WorkItem& item, int row) const {
    Rows rows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, row += kRowsPerPass) {
      const PackedRow packed(arguments_, item, row);
      const auto* from =
          static_cast<const std::byte*>(params_.q.data) + 2 * packed.Offset(params_.q, item);
      rows[pass] = row < kLatentTileRows && packed.query < item.sequence.q_len ? from : nullptr;
    }
    return rows;
  }

  CUTE_DEVICE Rows LocateKeys(Keys keys, int first_key) const {
    const bool paged = params_.page_table != nullptr;
    const int32_t* table = params_.page_table + int64_t{keys.batch} * params_.max_pages;
    // Two loops, so that the loads from the page table are in flight together.
    uint32_t outers[kPasses];
    uint32_t slots[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      uint32_t key = first_key + pass * kRowsPerPass;
      outers[pass] = key < keys.end ? keys.batch : ~0U;
      slots[pass] = paged ? arguments_.page_size.Take(key) : keys.first_row + key;
      if (paged && outers[pass] != ~0U) outers[pass] = table[key];
    }
    constexpr int kElementBytes = kFp8Cache ? 1 : 2;
    Rows rows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto* from = static_cast<const std::byte*>(params_.k.data) +
                         kElementBytes * params_.k.Offset(outers[pass], slots[pass], 0);
      rows[pass] = outers[pass] < (paged ? params_.pages : params_.batch) ? from : nullptr;
    }
    return rows;
  }

  // The rows were looked up before it waits for the stage, which hides the page table's latency.
  CUTE_DEVICE void Fill(const Rows& rows) {
    const int unit = Unit();
    uint64_t* full = shared_.ring.Acquire(at_);
    uint4* const to = &shared_.stages[at_.stage].At(FirstRow(), unit);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int bytes = rows[pass] != nullptr ? 2 * params_.head_dim - 16 * unit : 0;
#pragma unroll
      for (int panel = 0; panel < Stage::kPanels; ++panel) {
        Copy(rows[pass] + 16 * unit, panel * kPanelBytes, bytes, to + Distance(pass, panel));
      }
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(full);
    at_.Advance();
  }

  // Widens each block in its stage, while the next one arrives.
  CUTE_DEVICE void LoadFp8(Keys keys, int key, int blocks) {
    uint64_t* full = nullptr;
    int stage = 0;
#pragma unroll 1
    for (int block = 0; block <= blocks; ++block, key += Stage::kRows) {
      uint64_t* const earlier_full = full;
      Stage& earlier = shared_.stages[stage];
      stage = at_.stage;
      if (block < blocks) full = StartFp8(LocateKeys(keys, key + FirstRow()));
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (block == 0) continue;
      asm volatile("cp.async.wait_group 1;" ::: "memory");
      params_.k.type == DataType::kFp8E4M3 ? Widen<DataType::kFp8E4M3>(earlier)
                                           : Widen<DataType::kFp8E5M2>(earlier);
      cute::tma_store_fence();
      Barrier::arrive(earlier_full);
    }
  }

  // A thread's 16 bytes of FP8 land in one of the two units that they become. Half of a row's
  // threads take the odd panels and land in the second unit, which avoids bank conflicts.
  CUTE_DEVICE uint64_t* StartFp8(const Rows& rows) {
    const int unit = Unit();
    const int odd = unit / 4;
    uint64_t* full = shared_.ring.Acquire(at_);
    uint4* const to = &shared_.stages[at_.stage].At(FirstRow(), 2 * unit + odd);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int bytes = rows[pass] != nullptr ? params_.head_dim - 16 * unit : 0;
#pragma unroll
      for (int panel = 0; panel < Stage::kPanels; panel += 2) {
        if (panel + odd == Stage::kPanels) break;
        Copy(rows[pass] + 16 * unit, panel / 2 * kPanelBytes, bytes, to + Distance(pass, panel));
      }
    }
    at_.Advance();
    return full;
  }

  template <DataType kFrom>
  CUTE_DEVICE static void Widen(Stage& stage) {
    const int row = FirstRow();
    const int unit = Unit();
    const int odd = unit / 4;
    uint4* const own = &stage.At(row, 2 * unit + odd);
    uint4* const other = &stage.At(row, 2 * unit + 1 - odd);
    const auto widen = [](uint32_t low, uint32_t high) -> uint4 {
      return {WidenPair<kFrom, kType, 0>(low), WidenPair<kFrom, kType, 2>(low),
              WidenPair<kFrom, kType, 0>(high), WidenPair<kFrom, kType, 2>(high)};
    };
#pragma unroll 1
    for (int panel = 0; panel + odd < Stage::kPanels; panel += 2) {
      uint4 codes[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) codes[pass] = own[Distance(pass, panel)];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const auto [x, y, z, w] = codes[pass];
        own[Distance(pass, panel)] = widen(odd ? z : x, odd ? w : y);
        other[Distance(pass, panel)] = widen(odd ? x : z, odd ? y : w);
      }
    }
  }

  // In units, from a thread's first in a stage.
  CUTE_DEVICE static int Distance(int pass, int panel) {
    return panel * Stage::kPanelUnits + pass * kWarpgroupThreads;
  }

  // Starts to copy the 16 bytes at `offset`, or zeros if `from` has only `bytes`.
  CUTE_DEVICE void Copy(const std::byte* from, int offset, int bytes, uint4* to) const {
    asm volatile(
        "{ .reg .pred zeros; setp.le.s32 zeros, %2, %3;"
        "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, zeros, %4; }"
        :
        : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from + offset), "r"(bytes), "r"(offset),
          "l"(static_cast<uint64_t>(arguments_.cache_hint))
        : "memory");
  }

  const Arguments& arguments_;
  const AttentionParams& params_;
  Shared& shared_;
  Cursor at_;
};

}  // namespace kernelwire::cuda::hopper::latent
