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
    if constexpr (Config::kFp8) {
      if (arguments.copies_halves) [[unlikely]] {
        return CopyRows</*kInHalves=*/true>(cache, located, block);
      }
    }
    CopyRows</*kInHalves=*/false>(cache, located, block);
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

  CUTE_DEVICE static const char* Row(const char* data, uint32_t offset) {
    return data + offset * uint64_t{BytesOf(Config::kCacheType, kVectorElements)};
  }

  template <bool kInHalves>
  CUTE_DEVICE static void CopyRows(const Cache& cache, uint32_t located, Block& block) {
    const int byte = Lane() % Block::kPanelUnits * kUnitBytes;
    const uint32_t to = Opaque(block.Address(Lane() / Block::kPanelUnits, byte / kUnitBytes));
    const char* const from = Opaque(cache.data + byte);
#pragma unroll
    for (int rows = 0; rows < Config::kBlockKeys; rows += kRowsAtOnce) {
      const uint32_t offset = __shfl_sync(~0U, located, rows / kRowsAtOnce, Block::kPanelUnits);
#pragma unroll
      for (int units = 0; units < Config::kRowUnits; units += Block::kPanelUnits) {
        CopyUnit<kInHalves>(Block::Advance(to, rows, units), Row(from, offset) + units * kUnitBytes,
                            offset == kAbsent ? 0 : cache.row_bytes - byte - units * kUnitBytes);
      }
    }
  }

  // A line at a time. If two lanes know a row, they share its lines.
  CUTE_DEVICE void Prefetch(const Arguments& arguments, const Cache& cache, int kv_head) const {
    constexpr int kSharers = kWarpSize / Config::kBlockKeys;
    const uint32_t offset = Offset(arguments, cache, kv_head);
    const int rank = Lane() % Block::kPanelUnits * kRowsAtOnce / Config::kBlockKeys;
#pragma unroll
    for (int units = 0; units < Config::kRowUnits; units += kSharers * Block::kPanelUnits) {
      const int byte = (units + rank * Block::kPanelUnits) * kUnitBytes;
      if (offset == kAbsent || byte >= cache.row_bytes) continue;
      asm volatile("prefetch.global.L2 [%0];" : : "l"(Row(cache.data, offset) + byte));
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
