#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/few_rows/config.cuh"
#include "kernels/cuda/attention/hopper/decode/fragments.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// Where a block's rows are in the cache, whatever the size of its pages. Each lane knows one.
template <typename Config>
class BlockSource {
 public:
  CUTE_DEVICE BlockSource(const Arguments& arguments, const Segment& segment, int first_key) {
    const AttentionParams& params = arguments.params;
    const int key = first_key + MyRow();
    const int batch = segment.key_blocks.batch;
    if (key >= segment.end_key) return;
    if (params.page_table != nullptr) {
      int entry;
      arguments.page_size(entry, row_, key);
      outer_ = params.page_table[int64_t{batch} * params.max_pages + entry];
    } else {
      row_ = segment.sequence.kv_begin + key;
      outer_ = batch;
    }
  }

  // Starts to copy the block with cp.async. Rows past the keys, those of a page that is not in the
  // pool, and columns past the head_dim become zeros.
  CUTE_DEVICE void Copy(const Arguments& arguments, const Cache& cache, int kv_head,
                        Config::Block& block) const {
    const uint32_t located = Offset(arguments, cache, kv_head);
    const int unit = Lane() % Block::kPanelUnits;
    const int row = Lane() / Block::kPanelUnits;
    const uint32_t to = Opaque(block.Address(row, unit));
    const uint4* const from = Opaque(cache.data + unit);
#pragma unroll
    for (int rows = 0; rows < Config::kBlockKeys; rows += kRowsAtOnce) {
      const uint32_t offset = __shfl_sync(~0U, located, rows / kRowsAtOnce, Block::kPanelUnits);
#pragma unroll
      for (int units = 0; units < Config::kRowUnits; units += Block::kPanelUnits) {
        const uint32_t is_zero = offset == kAbsent || unit + units >= cache.row_units;
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %2, 0;"
            "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
            :
            : "r"(Block::Advance(to, rows, units)), "l"(from + offset + units), "r"(is_zero),
              "l"(static_cast<uint64_t>(CacheHint::EVICT_FIRST))
            : "memory");
      }
    }
  }

  // Brings the block's keys and values into L2.
  CUTE_DEVICE void Prefetch(const Arguments& arguments, int kv_head) const {
    Prefetch(arguments, arguments.keys, kv_head);
    Prefetch(arguments, arguments.values, kv_head);
  }

 private:
  using Block = Config::Block;
  static constexpr uint32_t kAbsent = ~0U;
  // One instruction copies a panel's width of so many rows.
  static constexpr int kRowsAtOnce = kWarpSize / Block::kPanelUnits;

  // The lanes that copy the same rows know one of them each.
  CUTE_DEVICE static int MyRow() {
    return (Lane() % Block::kPanelUnits * kRowsAtOnce + Lane() / Block::kPanelUnits) %
           Config::kBlockKeys;
  }

  // A line at a time. If two lanes know a row, they share its lines.
  CUTE_DEVICE void Prefetch(const Arguments& arguments, const Cache& cache, int kv_head) const {
    constexpr int kSharers = kWarpSize / Config::kBlockKeys;
    const uint32_t offset = Offset(arguments, cache, kv_head);
    const int rank = Lane() % Block::kPanelUnits * kRowsAtOnce / Config::kBlockKeys;
#pragma unroll
    for (int units = 0; units < Config::kRowUnits; units += kSharers * Block::kPanelUnits) {
      const int unit = units + rank * Block::kPanelUnits;
      if (offset == kAbsent || unit >= cache.row_units) continue;
      asm volatile("prefetch.global.L2 [%0];" : : "l"(cache.data + offset + unit));
    }
  }

  CUTE_DEVICE uint32_t Offset(const Arguments& arguments, const Cache& cache, int kv_head) const {
    return outer_ < arguments.outer_size
               ? outer_ * cache.outer_stride + row_ * cache.row_stride + kv_head * cache.head_stride
               : kAbsent;
  }

  uint32_t outer_ = kAbsent;
  int row_ = 0;
};

CUTE_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// A warp has two groups of copies in flight, one of keys and one of values.
CUTE_DEVICE void AwaitOlderCopies() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  __syncwarp();
}

}  // namespace kernelwire::cuda::hopper::few_rows
