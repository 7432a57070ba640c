#include <climits>
#include <cstdint>

#include "kernels/common/indexing/extent.h"
#include "kernels/cuda/attention/hopper/prefill/mask_pass.h"
#include "kernels/cuda/grid.h"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kThreads = 128;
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
  int64_t count;
};

// The 16 bytes that start at `key`, element by element. The last key stands in for those past it.
template <typename Code>
__device__ uint4 GatherUnit(const Code* row, int64_t stride, int key, int keys) {
  constexpr int kCodes = kUnitBytes / sizeof(Code);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kCodes; ++i) {
    const uint32_t code = row[min(key + i, keys - 1) * stride];
    words[i * sizeof(Code) / 4] |= code << (i * sizeof(Code) % 4 * 8);
  }
  return {words[0], words[1], words[2], words[3]};
}

template <typename Code>
__global__ void __launch_bounds__(kThreads)
    CopyMask(AttentionTensor mask, RowNumbers numbers, int keys, Extent row_units, uint4* copy) {
  AwaitEarlierKernels();
  AdmitNextKernel();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
       index < numbers.count * row_units.size(); index += int64_t{gridDim.x} * kThreads) {
    int64_t number = index;
    const auto key = static_cast<int>(row_units.Take(number) * (kUnitBytes / sizeof(Code)));
    int row;
    const Code* from = static_cast<const Code*>(mask.data) + numbers.Offset(mask, number, 1, row);
    copy[index] = GatherUnit(from, mask.last_stride, key, keys);
  }
}

// A word of elements that all hide their keys.
__device__ uint32_t HidingWord(DataType type) {
  if (type == DataType::kFloat32) return 0xFF800000;
  if (type == DataType::kBFloat16) return 0xFF80FF80;
  return type == DataType::kFloat16 ? 0xFC00FC00 : 0;
}

// A thread block searches the rows of one warp tile from one end, which blockIdx.y chooses, and
// stops at the first unit that shows a key. So it reads little more than the main kernel then
// skips.
template <typename Code>
__global__ void __launch_bounds__(kThreads)
    FindMaskRanges(AttentionTensor mask, RowNumbers numbers, MaskShape shape, KeyRange* ranges) {
  constexpr int kCodes = kUnitBytes / sizeof(Code);
  __shared__ int hidden_units;
  const bool from_end = blockIdx.y != 0;
  const int units = CeilDiv(shape.keys, kCodes);
  const int row_threads = shape.rows == 1 ? kThreads : kThreads / kWarpRows;
  const int thread = static_cast<int>(threadIdx.x);
  const int own_row = thread / row_threads;
  const uint32_t hiding = HidingWord(mask.type);
  AwaitEarlierKernels();
  AdmitNextKernel();

  for (int64_t number = blockIdx.x; number < numbers.count; number += gridDim.x) {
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
        if (i >= loads || unit_of(i) >= own_units) {
          loaded[i] = {hiding, hiding, hiding, hiding};
        } else if (key + kCodes > shape.keys) {
          loaded[i] = GatherUnit(row, 1, key, shape.keys);
        } else {
          loaded[i] = *reinterpret_cast<const uint4*>(row + key);
        }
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
      ranges[number].end = (units - hidden_units) * kCodes;
    } else {
      ranges[number].begin = hidden_units * kCodes;
    }
  }
}

Grid GridFor(dim3 blocks) {
  return {.blocks = blocks, .threads = kThreads, .shared_percent = kAllSharedMemoryPercent};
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
cudaError_t Copy(void* copy, const MaskShape& shape, AttentionTensor& mask, Launch& launch) {
  const AttentionTensor from = mask;
  const int64_t row_bytes = CopiedRowBytes(shape.keys * int64_t{sizeof(Code)});
  mask = Contiguous(shape, shape.rows, row_bytes / sizeof(Code));
  mask.data = copy;
  mask.type = from.type;
  mask.last_stride = from.last_stride != 0 ? 1 : 0;

  const RowNumbers numbers = NumberRows(shape, shape.rows);
  const Extent row_units(row_bytes / kUnitBytes);
  const cudaError_t error = LaunchKernel<CopyMask<Code>>(
      GridFor(BlocksFor(numbers.count * row_units.size(), kThreads)), launch, from, numbers,
      shape.keys, row_units, static_cast<uint4*>(copy));
  launch.dependent = true;
  return error;
}

template <typename Code>
cudaError_t Search(KeyRange* found, const MaskShape& shape, const AttentionTensor& mask,
                   MaskRanges& ranges, Launch& launch) {
  const int64_t row_tiles = CeilDiv(shape.rows, kWarpRows);
  const AttentionTensor layout = Contiguous(shape, row_tiles, 1);
  ranges = {found, layout.outer_stride, layout.head_stride, layout.row_stride};

  const RowNumbers numbers = NumberRows(shape, row_tiles);
  const cudaError_t error = LaunchKernel<FindMaskRanges<Code>>(
      GridFor(dim3(BlocksFor(numbers.count, 1), 2)), launch, mask, numbers, shape, found);
  launch.dependent = true;
  return error;
}

template <typename Code>
cudaError_t RunOn(const MaskScratch& scratch, AttentionParams& params, MaskRanges& ranges,
                  Launch& launch) {
  const MaskShape shape = MaskShape::Of(params);
  if (!HasAlignedRows<Code>(params.mask)) {
    const cudaError_t error = Copy<Code>(scratch.copy, shape, params.mask, launch);
    if (error != cudaSuccess) return error;
  }
  if (scratch.ranges == nullptr || shape.keys < kLeastSearchedKeys) return cudaSuccess;
  return Search<Code>(scratch.ranges, shape, params.mask, ranges, launch);
}

}  // namespace

cudaError_t RunMaskPass(const MaskScratch& scratch, AttentionParams& params, MaskRanges& ranges,
                        Launch& launch) {
  // An empty mask covers no score, and TMA cannot describe it.
  if (params.mask_rows == 0 || params.mask_keys == 0 || params.max_kv_len == 0) params.mask = {};
  if (!params.mask.present()) return cudaSuccess;
  switch (BitsOf(params.mask.type)) {
    case 8:
      return RunOn<uint8_t>(scratch, params, ranges, launch);
    case 16:
      return RunOn<uint16_t>(scratch, params, ranges, launch);
    default:
      return RunOn<uint32_t>(scratch, params, ranges, launch);
  }
}

}  // namespace kernelwire::cuda::hopper
