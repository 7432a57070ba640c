// The portable kernels for quantized weights: a matmul of few rows, and for more rows a pass that
// widens the weights for cuBLASLt. Both look each code up in a table in shared memory.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/grid.h"
#include "kernels/cuda/matmul/portable/matmul.h"
#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;

// The eight codes from element `index` on, a multiple of 8, lowest first.
__device__ uint64_t LoadCodes(const void* data, int bits, int64_t index) {
  const int64_t index_of_eight = index / kFragmentSize;
  if (bits == 4) return __ldg(static_cast<const uint32_t*>(data) + index_of_eight);
  if (bits == 8) return __ldg(static_cast<const uint64_t*>(data) + index_of_eight);
  const uint16_t* thirds = static_cast<const uint16_t*>(data) + 3 * index_of_eight;
  return __ldg(thirds) | uint64_t{__ldg(thirds + 1)} << 16 | uint64_t{__ldg(thirds + 2)} << 32;
}

// What each code of `type` stands for. Called by a whole block.
__device__ const float* TableOfCodes(DataType type) {
  __shared__ float numbers[256];
  for (int code = threadIdx.x; code < 1 << BitsOf(type); code += kThreads) {
    numbers[code] = Decode<float>(type, code);
  }
  __syncthreads();
  return numbers;
}

// The rows of both matrices are contiguous. A thread takes a fragment at a time.
__global__ void __launch_bounds__(kThreads)
    DequantizeKernel(const __grid_constant__ ScaledMatrix source,
                     const __grid_constant__ Matrix target) {
  const Matrix& values = source.values;
  const float* numbers = TableOfCodes(values.type);
  const int bits = BitsOf(values.type);
  const int64_t column = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kFragmentSize;
  if (column >= values.columns.size) return;
  const auto codes_of = [&](int64_t row) {
    return row < values.rows.size ? LoadCodes(values.data, bits, row * values.rows.stride + column)
                                  : 0;
  };
  uint64_t next = codes_of(blockIdx.y);
  for (int64_t row = blockIdx.y; row < values.rows.size; row += gridDim.y) {
    const uint64_t codes = next;
    next = codes_of(row + gridDim.y);
    Fragment<float> fragment;
    ForEachIndex([&](int i) { fragment[i] = numbers[codes >> i * bits & (1U << bits) - 1]; });
    source.Dequantize(row, column, fragment);
    target.Row(row).StoreFragment(column, fragment);
  }
}

// Adds the products of the patch of b at (first_k, column) to the accumulators of the rows from
// `row` on.
template <bool kIsKMajor>
__device__ void AddPatch(const Matrix& a, const ScaledMatrix& b, const float* numbers, int64_t row,
                         int64_t first_k, int64_t column, Fragment<float> (&accumulators)[kRows]) {
  const int bits = BitsOf(b.values.type);
  const int64_t first =
      b.values.offset + first_k * b.values.rows.stride + column * b.values.columns.stride;
  const int64_t line_stride = kIsKMajor ? b.values.columns.stride : b.values.rows.stride;
  uint64_t lines[kFragmentSize];
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i)
    lines[i] = LoadCodes(b.values.data, bits, first + i * line_stride);

  Fragment<float> zero = {};
  Fragment<float> scale = {1, 1, 1, 1, 1, 1, 1, 1};
  if (b.zero_point.present()) zero = b.zero_point.Row(first_k).LoadFragment<float>(column);
  b.scale.Scale(first_k, column, scale);

  Fragment<float> inputs[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (row + r < a.rows.size) inputs[r] = a.Row(row + r).LoadFragment<float>(first_k);
  }

  const uint32_t mask = (1U << bits) - 1;
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
#pragma unroll
    for (int j = 0; j < kFragmentSize; ++j) {
      const uint64_t code = kIsKMajor ? lines[j] >> (i * bits) : lines[i] >> (j * bits);
      const float weight = (numbers[code & mask] - zero[j]) * scale[j];
#pragma unroll
      for (int r = 0; r < kRows; ++r) accumulators[r][j] += inputs[r][i] * weight;
    }
  }
}

__device__ Fragment<float> SumOverGroup(ThreadGroup group, const Fragment<float>& accumulators) {
  return group.Reduce(accumulators, [](Fragment<float> x, const Fragment<float>& y) {
    for (int i = 0; i < kFragmentSize; ++i) x[i] += y[i];
    return x;
  });
}

// A block works out kRows x 8 accumulators. Its threads share k between them, and each takes 8 x 8
// patches of b. A patch is eight lines of eight codes whichever way b lies, and has one scale per
// column.
template <bool kIsKMajor>
__global__ void __launch_bounds__(kThreads)
    QuantizedMatmulKernel(const __grid_constant__ MatmulArgs args, int64_t tiles) {
  const ThreadGroup group;
  const float* numbers = TableOfCodes(args.b.values.type);

  const TensorRef& c = args.output.c;
  const int64_t m = c.dim(-2);
  const int64_t k = args.a.values.dim(-1);
  const int64_t down = CeilDiv(m, kRows);
  const int64_t across = c.dim(-1) / kFragmentSize;
  // Neighbouring blocks read the same columns of b, so that all but one find them in the cache.
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t row = tile % down * kRows;
    const int64_t column = tile / down % across * kFragmentSize;
    const int64_t batch = tile / down / across;
    const Matrix a(args.a.values, c, batch, m, k);
    const ScaledMatrix b = ScaledMatrix::Of(args.b, c, batch);

    Fragment<float> accumulators[kRows] = {};
#pragma unroll 1
    for (int64_t first_k = group.rank() * kFragmentSize; first_k < k;
         first_k += kThreads * kFragmentSize) {
      AddPatch<kIsKMajor>(a, b, numbers, row, first_k, column, accumulators);
    }

    // Thread r writes row r.
    Fragment<float> own = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (row + r >= m) break;
      const Fragment<float> total = SumOverGroup(group, accumulators[r]);
      if (group.rank() == r) own = total;
    }
    if (group.rank() < kRows && row + group.rank() < m) {
      MatmulWriter(args.output, batch).Write(row + group.rank(), column, own);
    }
  }
}

}  // namespace

cudaError_t LaunchDequantize(const StageArgs& args, cudaStream_t stream) {
  const TensorRef& whole = args.target;
  if (whole.volume() == 0) return cudaSuccess;
  ScaledMatrix source = ScaledMatrix::Of(args.source, whole, 0);
  Matrix target(whole, whole, 0, whole.dim(-2), whole.dim(-1));
  if (whole.stride(-1) != 1) {
    source = source.Transposed();
    target = target.Transposed();
  }
  // Each block takes enough rows to repay its table.
  constexpr int64_t kRowsPerBlock = 8;
  const dim3 blocks(CeilDiv(target.columns.size, kThreads * kFragmentSize),
                    std::min<int64_t>(CeilDiv(target.rows.size, kRowsPerBlock), UINT16_MAX));
  DequantizeKernel<<<blocks, kThreads, 0, stream>>>(source, target);
  return cudaGetLastError();
}

cudaError_t LaunchQuantizedMatmul(const MatmulArgs& args, cudaStream_t stream) {
  const MatmulArgs folded = WithBatchFoldedIntoRows(args);
  const int64_t tiles =
      BatchOf(folded.output.c) * CeilDiv(folded.m(), kRows) * (folded.n() / kFragmentSize);
  const auto kernel =
      args.b.values.stride(-2) == 1 ? QuantizedMatmulKernel<true> : QuantizedMatmulKernel<false>;
  kernel<<<BlocksFor(tiles, 1), kThreads, 0, stream>>>(folded, tiles);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
