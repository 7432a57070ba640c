// The kernel for a linear layer with few results, whose time is all latency. A block takes one
// MMA's tile, and its warps split K. So its weights wait in registers while the kernel before still
// runs, and one trip to L2 brings its rows, for the norm and the product alike.

#include <cstdint>

#include "kernels/common/fragment.h"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/narrow/narrow.h"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kResults = kNarrowTileRows * kNarrowTileColumns;
// In a step each lane of a quad takes a vector of the quad's row and columns. That permutes K alike
// for both operands. A chunk is the steps that the registers hold.
constexpr int kStepVectors = kWarps * 4;
constexpr int kChunkSteps = 6;
using Chunk = uint4[kChunkSteps];

// A row of a, a column of weights or the norm's scale. Past its end it has zeros.
class Line {
 public:
  CUTE_DEVICE Line(const Linear& linear, const void* data, int64_t offset)
      : vectors_(reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(data) + offset)),
        size_(data != nullptr ? linear.k / kVectorElements : 0) {}

  CUTE_DEVICE void Fetch(int chunk, Chunk& to) const {
    ForEachIndex<kChunkSteps>([&](int step) {
      const int index = (chunk * kChunkSteps + step) * kStepVectors + Warp() * 4 + Lane() % 4;
      to[step] = index < size_ ? vectors_[index] : uint4{};
    });
  }

 private:
  const uint4* vectors_;
  int size_;
};

template <DataType kType>
CUTE_DEVICE float SumOfSquares(const Chunk& chunk) {
  float sum = 0;
  ForEachIndex<kChunkSteps>([&](int step) {
    for (const float x : FloatVector<kType>(chunk[step]).elements) sum += x * x;
  });
  return sum;
}

// Of the quad's row, whose first chunk is at hand.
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
  __syncthreads();
  const float4 part = of_warps[Lane() / 4][Lane() % 4];
  return Rsqrt(Quotient(QuadSum(part.x + part.y + part.z + part.w), linear.k) +
               linear.norm.epsilon);
}

template <DataType kType>
__global__ void __launch_bounds__(kThreads, 1) NarrowLinear(const __grid_constant__ Linear linear) {
  __shared__ float2 partial_sums[kWarps][2][kWarpSize];
  const int first_row = blockIdx.x * kNarrowTileRows;
  const int first_column = blockIdx.y * kNarrowTileColumns;
  const auto column_at = [&](int index) { return min(first_column + index, linear.columns - 1); };
  const auto weights_at = [&](int index) {
    return Line(linear, linear.weights.values, column_at(index) * linear.weights.column_stride);
  };
  const Line row(linear, linear.a.data,
                 min(int64_t{first_row + Lane() / 4}, linear.rows - 1) * linear.a.stride);
  // A thread finishes the result at its own place in a warp's partial sums.
  const int own_row = first_row + threadIdx.x % kNarrowTileRows;
  const int own_column = threadIdx.x / kNarrowTileRows;

  AdmitNextKernel();
  if (!linear.weights_are_constant) AwaitEarlierKernels();
  Chunk upper, lower, scales, x;
  const auto fetch_constants = [&](int chunk) {
    weights_at(Lane() / 4).Fetch(chunk, upper);
    weights_at(Lane() / 4 + 8).Fetch(chunk, lower);
    Line(linear, linear.norm.scale, 0).Fetch(chunk, scales);
  };
  fetch_constants(0);
  const Rows& bias = linear.weights.bias;
  const uint32_t bias_code = bias.data != nullptr ? FetchCode(bias, column_at(own_column)) : 0;
  AwaitEarlierKernels();
  row.Fetch(0, x);

  const int chunks = CeilDiv(linear.k, kChunkSteps * kStepVectors * kVectorElements);
  const float factor = linear.norm.present ? NormFactor<kType>(linear, row, x, chunks) : 0;
  float sums[4] = {};
#pragma unroll 1
  for (int chunk = 0;;) {
    ForEachIndex<kChunkSteps>([&](int step) {
      const uint4 right =
          linear.norm.present ? Normalized<kType>(x[step], factor, scales[step]) : x[step];
      const uint4 u = upper[step];
      const uint4 l = lower[step];
      MultiplyAdd<kType>({u.x, l.x, u.y, l.y}, right.x, right.y, sums, sums + 2);
      MultiplyAdd<kType>({u.z, l.z, u.w, l.w}, right.z, right.w, sums, sums + 2);
    });
    if (++chunk == chunks) break;
    fetch_constants(chunk);
    row.Fetch(chunk, x);
  }

  partial_sums[Warp()][0][Lane()] = {sums[0], sums[1]};
  partial_sums[Warp()][1][Lane()] = {sums[2], sums[3]};
  __syncthreads();
  if (threadIdx.x >= kResults || own_row >= linear.rows ||
      first_column + own_column >= linear.columns) {
    return;
  }
  float sum = 0;
  for (const auto& of_warp : partial_sums)
    sum += reinterpret_cast<const float*>(of_warp)[threadIdx.x];
  StoreNumber(linear.c, own_row * linear.c.stride + first_column + own_column,
              sum + Decode(bias, bias_code));
}

}  // namespace

cudaError_t LaunchNarrowLinear(const Linear& linear, const Launch& launch) {
  const Grid grid = {.blocks = dim3(CeilDiv(linear.rows, kNarrowTileRows),
                                    CeilDiv(linear.columns, kNarrowTileColumns)),
                     .threads = kThreads};
  return linear.a.type == DataType::kFloat16
             ? LaunchKernel<NarrowLinear<DataType::kFloat16>>(grid, launch, linear)
             : LaunchKernel<NarrowLinear<DataType::kBFloat16>>(grid, launch, linear);
}

}  // namespace kernelwire::cuda::hopper
