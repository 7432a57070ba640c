// The kernel for a linear layer with few results, whose time is all latency. A block takes one
// MMA's tile, and its workers split K. So its weights wait in registers while the kernel before
// still runs, and one trip to L2 brings its rows, for the norm and the product alike. Two more
// warps prepare the epilogue meanwhile.

#include <cuda_pipeline_primitives.h>
#include <cutlass/arch/barrier.h>

#include <cstdint>

#include "kernels/common/fragment.h"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/narrow/narrow.h"
#include "kernels/cuda/matmul/hopper/pair_epilogue.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kWarps = 16;
constexpr int kWorkers = kWarps * kWarpSize;
constexpr int kThreads = kWorkers + kNarrowTileRows * kNarrowTilePairs;
// In a step each lane of a quad takes a vector of the quad's row and columns. That permutes K alike
// for both operands. A chunk is the steps that the registers hold.
constexpr int kStepVectors = kWarps * 4;
constexpr int kChunkSteps = 6;
using Chunk = uint4[kChunkSteps];

CUTE_DEVICE int VectorOf(int chunk, int step) {
  return (chunk * kChunkSteps + step) * kStepVectors + Warp() * 4 + Lane() % 4;
}

// A row of a, or a column of weights. Past its end it has zeros.
class Line {
 public:
  CUTE_DEVICE Line(const Linear& linear, const void* data, int64_t offset)
      : vectors_(reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(data) + offset)),
        size_(linear.k / kVectorElements) {}

  CUTE_DEVICE void Fetch(int chunk, Chunk& to) const {
    ForEachIndex<kChunkSteps>([&](int step) {
      to[step] = VectorOf(chunk, step) < size_ ? vectors_[VectorOf(chunk, step)] : uint4{};
    });
  }

 private:
  const uint4* vectors_;
  int size_;
};

// The norm's scale, padded with zeros to whole chunks.
using Scale = uint4[kMaxNarrowNormK / kVectorElements];
static_assert(sizeof(Scale) % (kStepVectors * sizeof(Chunk)) == 0);

CUTE_DEVICE void FetchScale(const Linear& linear, Scale& scale) {
  for (int index = threadIdx.x; index < kMaxNarrowNormK / kVectorElements; index += kWorkers) {
    if (index * kVectorElements < linear.k) {
      __pipeline_memcpy_async(&scale[index], static_cast<const uint4*>(linear.norm.scale) + index,
                              sizeof(uint4));
    } else {
      scale[index] = {};
    }
  }
  __pipeline_commit();
}

template <DataType kType>
CUTE_DEVICE float SumOfSquares(const Chunk& chunk) {
  float sum = 0;
  ForEachIndex<kChunkSteps>([&](int step) {
    for (const float x : FloatVector<kType>(chunk[step]).elements) sum += x * x;
  });
  return sum;
}

// Of the quad's row, whose first chunk is at hand. The scale has then arrived too.
template <DataType kType>
CUTE_DEVICE float NormFactor(const Linear& linear, const Line& row, const Chunk& first,
                             int chunks) {
  __shared__ float4 of_warps[kNarrowTileRows][kWarps / 4];
  float squares = SumOfSquares<kType>(first);
#pragma unroll 1
  for (int chunk = 1; chunk < chunks; ++chunk) {
    Chunk later;
    row.Fetch(chunk, later);
    squares += SumOfSquares<kType>(later);
  }
  reinterpret_cast<float*>(of_warps[Lane() / 4])[Warp()] = QuadSum(squares);
  __pipeline_wait_prior(0);
  cutlass::arch::NamedBarrier::sync(kWorkers, /*barrier_id=*/0U);
  const float4 part = of_warps[Lane() / 4][Lane() % 4];
  return Rsqrt(Quotient(QuadSum(part.x + part.y + part.z + part.w), linear.k) +
               linear.norm.epsilon);
}

// By warp, column of the pair, pair and row.
using PartialSums = float[kWarps][2][kNarrowTilePairs][kNarrowTileRows];

template <DataType kType>
CUTE_DEVICE void Multiply(const Linear& linear, int row_index, int2 columns, bool gated,
                          PartialSums& partial_sums) {
  __shared__ Scale scale;
  const Weights& second = gated ? linear.up : linear.weights;
  const Line row(linear, linear.a.data, row_index * linear.a.stride);
  Chunk upper, lower, x;
  const auto fetch_weights = [&](int chunk) {
    Line(linear, linear.weights.values, columns.x * linear.weights.column_stride)
        .Fetch(chunk, upper);
    Line(linear, second.values, columns.y * second.column_stride).Fetch(chunk, lower);
  };
  fetch_weights(0);
  if (linear.norm.present) FetchScale(linear, scale);
  AwaitEarlierKernels();
  row.Fetch(0, x);

  const int chunks = CeilDiv(linear.k, kChunkSteps * kStepVectors * kVectorElements);
  const float factor = linear.norm.present ? NormFactor<kType>(linear, row, x, chunks) : 0;
  float sums[4] = {};
#pragma unroll 1
  for (int chunk = 0;;) {
    ForEachIndex<kChunkSteps>([&](int step) {
      const uint4 right = linear.norm.present
                              ? Normalized<kType>(x[step], factor, scale[VectorOf(chunk, step)])
                              : x[step];
      const uint4 u = upper[step];
      const uint4 l = lower[step];
      MultiplyAdd<kType>({u.x, l.x, u.y, l.y}, right.x, right.y, sums, sums + 2);
      MultiplyAdd<kType>({u.z, l.z, u.w, l.w}, right.z, right.w, sums, sums + 2);
    });
    if (++chunk == chunks) break;
    fetch_weights(chunk);
    row.Fetch(chunk, x);
  }
  for (int i = 0; i < 2; ++i)
    reinterpret_cast<float2*>(partial_sums[Warp()][i])[Lane()] = {sums[2 * i], sums[2 * i + 1]};
}

template <DataType kType>
__global__ void __launch_bounds__(kThreads, 1)
    NarrowLinear(const Pairing pairing, const __grid_constant__ Linear linear) {
  __shared__ __align__(8) PartialSums partial_sums;
  const int last_row = static_cast<int>(linear.rows) - 1;
  const int first_row = blockIdx.x * kNarrowTileRows;
  const int first_pair = blockIdx.y * kNarrowTilePairs;
  AdmitNextKernel();
  if (!linear.weights_are_constant) AwaitEarlierKernels();
  if (threadIdx.x < kWorkers) {
    Multiply<kType>(linear, min(first_row + Lane() / 4, last_row),
                    pairing.ColumnsOf(first_pair + Lane() / 4), pairing.gated, partial_sums);
    return cutlass::arch::NamedBarrier::arrive(kThreads, /*barrier_id=*/1U);
  }

  const int row = threadIdx.x % kNarrowTileRows;
  const int pair = (threadIdx.x - kWorkers) / kNarrowTileRows;
  AwaitEarlierKernels();
  const PairEpilogue epilogue(linear, pairing, min(first_row + row, last_row),
                              min(first_pair + pair, pairing.pairs - 1));
  cutlass::arch::NamedBarrier::sync(kThreads, /*barrier_id=*/1U);
  float2 sums = {};
#pragma unroll
  for (const auto& of_warp : partial_sums)
    sums = {sums.x + of_warp[0][pair][row], sums.y + of_warp[1][pair][row]};
  if (first_row + row <= last_row && first_pair + pair < pairing.pairs) epilogue.Write(sums);
}

}  // namespace

cudaError_t LaunchNarrowLinear(const Linear& linear, const Launch& launch) {
  const Pairing pairing = Pairing::Of(linear);
  const Grid grid = {.blocks = dim3(CeilDiv(linear.rows, kNarrowTileRows),
                                    CeilDiv(pairing.pairs, kNarrowTilePairs)),
                     .threads = kThreads};
  return linear.a.type == DataType::kFloat16
             ? LaunchKernel<NarrowLinear<DataType::kFloat16>>(grid, launch, pairing, linear)
             : LaunchKernel<NarrowLinear<DataType::kBFloat16>>(grid, launch, pairing, linear);
}

}  // namespace kernelwire::cuda::hopper
