#include <algorithm>
#include <climits>
#include <cstdint>

#include "kernels/common/indexing/extent.h"
#include "kernels/cuda/attention/hopper/prefill/mask_pass.h"
#include "kernels/cuda/grid.h"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kThreads = 128;
constexpr uint32_t kMostBlocks = 1 << 14;  // For the search from each end, and for the copy.
constexpr int kUnitBytes = sizeof(uint4);
constexpr int kMostLoadsInFlight = 4;

// Numbers a mask's rows, or its groups of rows, by outer, head and row.
struct RowNumbers {
  __device__ int64_t Offset(const AttentionTensor& mask, int64_t number, int rows_per_number,
                            int& row) const {
    row = static_cast<int>(rows.Take(number)) * rows_per_number;
    const int64_t head = heads.Take(number);
    return mask.Offset(number, row, head);
  }

  Extent rows;
  Extent heads;
  int64_t count = 0;
};

struct PassArguments {
  AttentionTensor mask;
  MaskShape shape;
  bool is_aligned;

  // The first blocks search, two for each warp tile.
  uint32_t search_blocks = 0;
  RowNumbers warp_tiles;
  KeyRange* ranges = nullptr;

  // The others copy, but only the keys that a row may see: from row + seen.begin to row + seen.end.
  RowNumbers rows;
  Extent row_units;
  KeyRange seen = {-kUnboundedWindow, kUnboundedWindow};
  uint4* copy = nullptr;
};

// The 16 bytes of a row that start at `key`. The last key stands in for those past it.
template <typename Code>
__device__ uint4 LoadUnit(const PassArguments& arguments, const Code* row, int key) {
  constexpr int kCodes = kUnitBytes / sizeof(Code);
  const int keys = arguments.shape.keys;
  const int64_t stride = arguments.mask.last_stride;
  if (arguments.is_aligned && key + kCodes <= keys) {
    return *reinterpret_cast<const uint4*>(row + key);
  }
  uint32_t words[5] = {};
  if (stride == 1 && key > 0 && key + 2 * kCodes <= keys) {
    const auto address = reinterpret_cast<uintptr_t>(row + key);
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = reinterpret_cast<const uint32_t*>(address / 4 * 4)[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], address % 4 * 8);
  } else {
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      const uint32_t code = row[min(key + i, keys - 1) * stride];
      words[i * sizeof(Code) / 4] |= code << (i * sizeof(Code) % 4 * 8);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

template <typename Code>
__device__ void CopyRows(const PassArguments& arguments, uint32_t block, uint32_t blocks) {
  constexpr int kCodes = kUnitBytes / sizeof(Code);
  const int64_t units = arguments.rows.count * arguments.row_units.size();
  for (int64_t index = int64_t{block} * kThreads + threadIdx.x; index < units;
       index += int64_t{blocks} * kThreads) {
    int64_t number = index;
    const auto key = static_cast<int>(arguments.row_units.Take(number) * kCodes);
    int row;
    const int64_t offset = arguments.rows.Offset(arguments.mask, number, 1, row);
    if (key - row + kCodes <= arguments.seen.begin || key - row >= arguments.seen.end) continue;
    arguments.copy[index] =
        LoadUnit(arguments, static_cast<const Code*>(arguments.mask.data) + offset, key);
  }
}

// A word of elements that all hide their keys.
__device__ uint32_t HidingWord(DataType type) {
  if (type == DataType::kFloat32) return 0xFF800000;
  if (type == DataType::kBFloat16) return 0xFF80FF80;
  return type == DataType::kFloat16 ? 0xFC00FC00 : 0;
}

// A thread block searches the rows of one warp tile from one end, and stops at the first unit that
// shows a key. So it reads little more than the main kernel then skips.
template <typename Code>
__device__ void SearchRows(const PassArguments& arguments) {
  constexpr int kCodes = kUnitBytes / sizeof(Code);
  __shared__ int hidden_units;
  const AttentionTensor& mask = arguments.mask;
  const MaskShape& shape = arguments.shape;
  const RowNumbers& numbers = arguments.warp_tiles;
  const bool from_end = blockIdx.x % 2 != 0;
  const int units = CeilDiv(shape.keys, kCodes);
  const int row_threads = shape.rows == 1 ? kThreads : kThreads / kWarpRows;
  const int thread = static_cast<int>(threadIdx.x);
  const int own_row = thread / row_threads;
  const uint32_t hiding = HidingWord(mask.type);

  for (int64_t number = blockIdx.x / 2; number < numbers.count;
       number += arguments.search_blocks / 2) {
    int first_row;
    const Code* row = static_cast<const Code*>(mask.data) + own_row * mask.row_stride +
                      numbers.Offset(mask, number, kWarpRows, first_row);
    const int own_units = first_row + own_row < shape.rows ? units : 0;
    if (thread == 0) hidden_units = units;

    int shown = INT_MAX;  // Units count from the end at which the search starts.
    for (int first = 0, loads = 1; first < units;
         first += loads * row_threads, loads = kMostLoadsInFlight) {
      const auto unit_of = [&](int load) {
        return first + load * row_threads + thread % row_threads;
      };
      uint4 loaded[kMostLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kMostLoadsInFlight; ++i) {
        const int key = (from_end ? units - 1 - unit_of(i) : unit_of(i)) * kCodes;
        loaded[i] = i < loads && unit_of(i) < own_units ? LoadUnit(arguments, row, key)
                                                        : uint4{hiding, hiding, hiding, hiding};
      }
#pragma unroll
      for (int i = kMostLoadsInFlight - 1; i >= 0; --i) {
        const auto [x, y, z, w] = loaded[i];
        if (x != hiding || y != hiding || z != hiding || w != hiding) shown = unit_of(i);
      }
      if (__syncthreads_or(shown != INT_MAX) != 0) break;
    }

    shown = __reduce_min_sync(~0U, shown);
    if (thread % kWarpSize == 0) atomicMin(&hidden_units, shown);
    __syncthreads();
    if (thread != 0) continue;
    if (from_end) {
      arguments.ranges[number].end = (units - hidden_units) * kCodes;
    } else {
      arguments.ranges[number].begin = hidden_units * kCodes;
    }
  }
}

template <typename Code>
__global__ void __launch_bounds__(kThreads)
    PrepareMask(const __grid_constant__ PassArguments arguments) {
  AwaitEarlierKernels();
  AdmitNextKernel();
  const uint32_t searchers = arguments.search_blocks;
  if (blockIdx.x < searchers) return SearchRows<Code>(arguments);
  CopyRows<Code>(arguments, blockIdx.x - searchers, gridDim.x - searchers);
}

RowNumbers NumberRows(const MaskShape& shape, int64_t rows) {
  return {Extent(rows), Extent(shape.heads), rows * shape.heads * shape.outer};
}

// A contiguous tensor of this shape, with a stride of 0 where that has a size of 1.
AttentionTensor Contiguous(const MaskShape& shape, int64_t rows, int64_t row_length) {
  return {.outer_stride = shape.outer > 1 ? shape.heads * rows * row_length : 0,
          .row_stride = rows > 1 ? row_length : 0,
          .head_stride = shape.heads > 1 ? rows * row_length : 0};
}

template <typename Code>
bool HasAlignedRows(const AttentionTensor& mask) {
  const uint64_t strides = mask.outer_stride | mask.row_stride | mask.head_stride;
  const uint64_t bytes = reinterpret_cast<uintptr_t>(mask.data) | strides * sizeof(Code);
  return mask.last_stride == 1 && bytes % kRowAlignmentBytes == 0;
}

template <typename Code>
cudaError_t RunOn(const MaskScratch& scratch, const Launch& launch, AttentionParams& params,
                  MaskPass& pass) {
  const MaskShape shape = MaskShape::Of(params);
  PassArguments arguments{
      .mask = params.mask, .shape = shape, .is_aligned = HasAlignedRows<Code>(params.mask)};
  if (scratch.ranges != nullptr && shape.keys >= kLeastSearchedKeys) {
    const int64_t row_tiles = CeilDiv(shape.rows, kWarpRows);
    const AttentionTensor layout = Contiguous(shape, row_tiles, 1);
    pass.ranges = {scratch.ranges, layout.outer_stride, layout.head_stride, layout.row_stride};
    arguments.warp_tiles = NumberRows(shape, row_tiles);
    arguments.search_blocks = 2 * std::min(BlocksFor(arguments.warp_tiles.count, 1), kMostBlocks);
    arguments.ranges = scratch.ranges;
  }
  uint32_t blocks = arguments.search_blocks;
  if (!arguments.is_aligned) {
    const int64_t row_bytes = CopiedRowBytes(shape.keys * int64_t{sizeof(Code)});
    params.mask = Contiguous(shape, shape.rows, row_bytes / sizeof(Code));
    params.mask.data = scratch.copy;
    params.mask.type = arguments.mask.type;
    params.mask.last_stride = arguments.mask.last_stride != 0 ? 1 : 0;
    arguments.rows = NumberRows(shape, shape.rows);
    arguments.row_units = Extent(row_bytes / kUnitBytes);
    arguments.copy = static_cast<uint4*>(scratch.copy);
    if (params.sequences == nullptr && shape.rows > 1 && shape.keys > 1) {
      const int32_t position = params.uniform.q_position;
      arguments.seen = {position - params.window_left, position + params.window_right + 1};
    }
    blocks +=
        std::min(BlocksFor(arguments.rows.count * row_bytes / kUnitBytes, kThreads), kMostBlocks);
  }
  if (blocks == 0) return cudaSuccess;

  const Grid grid{.blocks = blocks, .threads = kThreads, .shared_percent = kAllSharedMemoryPercent};
  pass.launched = true;
  return LaunchKernel<PrepareMask<Code>>(grid, launch, arguments);
}

}  // namespace

cudaError_t RunMaskPass(const MaskScratch& scratch, const Launch& launch, AttentionParams& params,
                        MaskPass& pass) {
  // An empty mask covers no score, and TMA cannot describe it.
  if (params.mask_rows == 0 || params.mask_keys == 0 || params.max_kv_len == 0) params.mask = {};
  if (!params.mask.present()) return cudaSuccess;
  switch (BitsOf(params.mask.type)) {
    case 8:
      return RunOn<uint8_t>(scratch, launch, params, pass);
    case 16:
      return RunOn<uint16_t>(scratch, launch, params, pass);
    default:
      return RunOn<uint32_t>(scratch, launch, params, pass);
  }
}

}  // namespace kernelwire::cuda::hopper
