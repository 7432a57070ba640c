#pragma once

// Runs an op of float_rows.cuh on a copy of its rows in shared memory.

#include <cuda_pipeline_primitives.h>

#include <cstdint>
#include <optional>

#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/rowwise/row_task.cuh"

namespace kernelwire::cuda {

// Moves bytes between addresses that are aligned alike, with a whole block. copy_vector(to, from)
// takes those that are aligned vectors.
template <typename CopyVector>
__device__ void CopyBytes(char* to, const char* from, int bytes, CopyVector copy_vector) {
  constexpr int kVector = sizeof(uint4);
  const auto thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  const auto step = static_cast<int>(blockDim.x * blockDim.y) * kVector;
  const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(from) % kVector), bytes);
  const int tail = bytes - (bytes - head) % kVector;
  for (int at = head + thread * kVector; at < tail; at += step) copy_vector(to + at, from + at);
  const int edge = thread < head ? thread : tail + thread - head;
  if (edge < bytes) to[edge] = from[edge];
}

// Runs the op on a copy in shared memory of the block's stretch of x. With serial access that is a
// short row for each thread, and the results go back the same way: together such rows are vectors,
// even if each is not. Otherwise it is one part of a long row, far more than registers hold.
template <typename Share, typename Op>
__global__ void __maxnreg__((kRegisters<Share, Op>))
    StagedRowsKernel(const __grid_constant__ Op op, const __grid_constant__ RowGrid grid) {
  constexpr bool kIsSerial = Share::kAccess == Access::kSerial;
  constexpr bool kStagesY = kIsSerial && Op::kNeedsWholeRow;
  extern __shared__ __align__(16) char memory[];
  const RowTask task(grid, 1, /*is_plain=*/kIsSerial);
  const int size = IsHalf(op.x.type) ? 2 : 4;
  const uint32_t first_row = blockIdx.x * blockDim.x;
  const int64_t begin = size * (kIsSerial ? first_row * grid.length : task.Part(op.x).offset);
  const int bytes =
      size * (kIsSerial ? min(blockDim.x, grid.rows - first_row) * grid.length : task.length());
  const char* x = static_cast<const char*>(op.x.data) + begin;
  char* tile = memory + reinterpret_cast<uintptr_t>(x) % sizeof(uint4);
  FollowEarlierKernels(op.writes_float32());

  CopyBytes(tile, x, bytes,
            [](char* to, const char* from) { __pipeline_memcpy_async(to, from, sizeof(uint4)); });
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  Op staged = op;
  staged.x.data = tile - begin;
  if constexpr (kStagesY) staged.y = staged.x;
  staged.template Run<Share>(task);
  if constexpr (kStagesY) {
    __syncthreads();
    CopyBytes(static_cast<char*>(op.y.data) + begin, tile, bytes, [](char* to, const char* from) {
      reinterpret_cast<const Words<sizeof(uint4)>*>(from)->WriteTo(to);
    });
  }
}

// Both launches need contiguous rows in every operand, and y aligned like x.
//
// Nothing, unless the rows are short and follow each other without gaps.
template <typename Op>
std::optional<cudaError_t> LaunchShortRows(const Op& op, const RowSpace& space, LaunchSite site) {
  constexpr unsigned kThreads = 128;
  constexpr int64_t kMostRowBytes = 256;
  const int64_t row_bytes = space.length() * BitsOf(op.x.type) / 8;
  // Rows of whole vectors would start in the same few banks.
  bool suits = row_bytes <= kMostRowBytes && space.length() % kFragmentSize != 0 &&
               space.dim(0) == space.rows() && op.x.row_strides[0] == space.length();
  if constexpr (Op::kNeedsWholeRow) {
    suits &= op.writes_rows() && op.y.type == op.x.type && op.y.row_strides == op.x.row_strides;
  }
  if (!suits) return std::nullopt;
  const GridShape shape = {.blocks = static_cast<unsigned>(CeilDiv(space.rows(), kThreads)),
                           .threads = kThreads,
                           .shared_bytes = kThreads * row_bytes + sizeof(uint4)};
  return LaunchOverlapped<StagedRowsKernel<Chunk<Access::kSerial, 1, kLargeShare / 2>, Op>>(
      shape, site, op, RowGrid(space, 1));
}

// Nothing, unless there are many 16-bit rows that each fit the shared memory of a cluster. Float32
// keeps enough bytes in flight from registers.
template <typename Share, typename Op>
std::optional<cudaError_t> LaunchLongRows(const Op& op, const RowSpace& space, LaunchSite site) {
  constexpr auto kKernel = StagedRowsKernel<Share, Op>;
  constexpr int64_t kMostPartBytes = 70 << 10;  // Three blocks share a processor.
  constexpr unsigned kThreads = 256;
  constexpr int64_t kManyRows = 128;
  constexpr int64_t kSize = sizeof(uint16_t);
  const unsigned parts =
      PowerOfTwoFor(CeilDiv(space.length() * kSize, kMostPartBytes), kMaxClusterBlocks);
  const RowGrid grid(space, parts);
  if (!IsHalf(op.x.type) || grid.part_length * kSize > kMostPartBytes || space.rows() < kManyRows ||
      !HasHopperCode<kKernel>()) {
    return std::nullopt;
  }
  static const cudaError_t allowed = cudaFuncSetAttribute(
      kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostPartBytes + sizeof(uint4));
  if (allowed != cudaSuccess) return allowed;
  const GridShape shape = {.blocks = dim3(space.rows(), parts),
                           .threads = dim3(1, kThreads),
                           .shared_bytes = grid.part_length * kSize + sizeof(uint4),
                           .cluster_blocks = parts};
  return LaunchOverlapped<kKernel>(shape, site, op, grid);
}

}  // namespace kernelwire::cuda
