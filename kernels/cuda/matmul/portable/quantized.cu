// A block works out kRows x 8 sums. Its threads share k between them, and each takes 8 x 8 patches
// of b. A patch is eight runs of eight codes whichever way b lies, and has one scale per column.

#include <cstdint>

#include "kernels/cuda/grid.h"
#include "kernels/cuda/matmul/portable/matmul.h"
#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;

// The eight codes from element `index` on, a multiple of 8, lowest first.
__device__ uint64_t LoadRun(const void* data, int bits, int64_t index) {
  const int64_t run = index / kPackSize;
  if (bits == 4) return __ldg(static_cast<const uint32_t*>(data) + run);
  if (bits == 8) return __ldg(static_cast<const uint64_t*>(data) + run);
  const uint16_t* thirds = static_cast<const uint16_t*>(data) + 3 * run;
  return __ldg(thirds) | uint64_t{__ldg(thirds + 1)} << 16 | uint64_t{__ldg(thirds + 2)} << 32;
}

// Adds the products of the patch of b at (depth, column) to the sums of the rows from `row` on.
template <bool kRunsAlongK>
__device__ void AddPatch(const Matrix& a, const ScaledMatrix& b, const float* numbers, int64_t row,
                         int64_t depth, int64_t column, Pack<float> (&sums)[kRows]) {
  const int bits = BitsOf(b.values.type);
  const int64_t first =
      b.values.offset + depth * b.values.rows.stride + column * b.values.columns.stride;
  const int64_t run_stride = kRunsAlongK ? b.values.columns.stride : b.values.rows.stride;
  uint64_t runs[kPackSize];
#pragma unroll
  for (int i = 0; i < kPackSize; ++i)
    runs[i] = LoadRun(b.values.data, bits, first + i * run_stride);

  Pack<float> zero = {};
  Pack<float> scale = {1, 1, 1, 1, 1, 1, 1, 1};
  if (b.zero_point.present()) zero = b.zero_point.Row(depth).LoadPack<float>(column);
  b.scale.Scale(depth, column, scale);

  Pack<float> inputs[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (row + r < a.rows.size) inputs[r] = a.Row(row + r).LoadPack<float>(depth);
  }

  const uint32_t mask = (1U << bits) - 1;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) {
      const uint64_t code = kRunsAlongK ? runs[j] >> (i * bits) : runs[i] >> (j * bits);
      const float weight = (numbers[code & mask] - zero[j]) * scale[j];
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r][j] += inputs[r][i] * weight;
    }
  }
}

__device__ Pack<float> SumOverTeam(Team team, const Pack<float>& sums) {
  return team.Reduce(sums, [](Pack<float> x, const Pack<float>& y) {
    for (int i = 0; i < kPackSize; ++i) x[i] += y[i];
    return x;
  });
}

template <bool kRunsAlongK>
__global__ void __launch_bounds__(kThreads)
    PackedMatmulKernel(const __grid_constant__ MatmulArgs args, int64_t tiles) {
  const Team team;
  const DataType type = args.b.values.type;
  __shared__ float numbers[256];  // What each code stands for.
  for (int code = team.rank(); code < 1 << BitsOf(type); code += kThreads) {
    numbers[code] = Decode<float>(type, code);
  }
  __syncthreads();

  const TensorRef& c = args.output.c;
  const int64_t m = c.dim(-2);
  const int64_t k = args.a.values.dim(-1);
  const int64_t down = CeilDiv(m, kRows);
  const int64_t across = c.dim(-1) / kPackSize;
  // Neighbouring blocks read the same columns of b, so that all but one find them in the cache.
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t row = tile % down * kRows;
    const int64_t column = tile / down % across * kPackSize;
    const int64_t batch = tile / down / across;
    const Matrix a(args.a.values, c, batch, m, k);
    const ScaledMatrix b = ScaledMatrix::Of(args.b, c, batch);

    Pack<float> sums[kRows] = {};
#pragma unroll 1
    for (int64_t depth = team.rank() * kPackSize; depth < k; depth += kThreads * kPackSize) {
      AddPatch<kRunsAlongK>(a, b, numbers, row, depth, column, sums);
    }

    // Thread r writes row r.
    Pack<float> own = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (row + r >= m) break;
      const Pack<float> total = SumOverTeam(team, sums[r]);
      if (team.rank() == r) own = total;
    }
    if (team.rank() < kRows && row + team.rank() < m) {
      MatmulWriter(args.output, batch).Write(row + team.rank(), column, own);
    }
  }
}

}  // namespace

cudaError_t LaunchPackedMatmul(const MatmulArgs& args, cudaStream_t stream) {
  const MatmulArgs folded = WithBatchFoldedIntoRows(args);
  const int64_t tiles =
      BatchOf(folded.output.c) * CeilDiv(folded.m(), kRows) * (folded.n() / kPackSize);
  const auto kernel =
      args.b.values.stride(-2) == 1 ? PackedMatmulKernel<true> : PackedMatmulKernel<false>;
  kernel<<<BlocksFor(tiles, 1), kThreads, 0, stream>>>(folded, tiles);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
