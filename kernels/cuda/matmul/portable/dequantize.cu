// Widens a quantized input for cuBLASLt, at the speed of memory. A block takes a tile of lines, and
// first decodes into shared memory every code of the type and each of the tile's scales. An element
// then costs one look-up and no division.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>

#include "kernels/common/indexing/extent.h"
#include "kernels/cuda/matmul/portable/batch_offset.cuh"
#include "kernels/cuda/matmul/portable/matmul.h"
#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLinesPerThread = 8;
constexpr int kTileLines = kWarps * kLinesPerThread;
constexpr int kTileLength = kWarpSize * kFragmentSize;
constexpr int kMaxCells = kTileLines * kTileLength / kFragmentSize;

// The rows of these matrices are the contiguous lines. A cell is a patch of a tile that has one
// scale and one zero point.
struct Tiling {
  ScaledMatrix source;
  Matrix target;
  Extent across;  // In tiles.
  Extent down;
  int cell_lines_log2 = 0;
  int cell_length_log2 = 0;  // A cell is one element long, or else whole fragments.
};

// Eight codes, lowest first.
template <int kBits>
__device__ auto LoadCodes(const std::byte* address) {
  if constexpr (kBits == 4) {
    return *reinterpret_cast<const uint32_t*>(address);
  } else if constexpr (kBits == 8) {
    return *reinterpret_cast<const uint64_t*>(address);
  } else {
    const auto* thirds = reinterpret_cast<const uint16_t*>(address);
    return thirds[0] | uint64_t{thirds[1]} << 16 | uint64_t{thirds[2]} << 32;
  }
}

// Past the matrix's edge it repeats the last element.
__device__ float LoadClamped(const Matrix& table, int64_t offset, uint32_t line, uint32_t column) {
  const auto along = [](const Matrix::Axis& axis, uint32_t index) {
    index = min(index, static_cast<uint32_t>(axis.size) - 1);
    return (axis.repeat == 1 ? index : index / static_cast<uint32_t>(axis.repeat)) * axis.stride;
  };
  offset += along(table.rows, line) + along(table.columns, column);
  return LoadElement<float>(table.data, table.type, offset);
}

// Where a tile's column lies in a row of cells, so that a warp reads adjacent ones.
__device__ unsigned Shuffled(unsigned column) {
  return column % kFragmentSize * kWarpSize + column % kTileLength / kFragmentSize;
}

template <DataType kType>
__device__ void StoreHalves(std::byte* address, const Fragment<float>& x) {
  *reinterpret_cast<uint4*>(address) = {
      EncodePair<kType>(x[0], x[1]), EncodePair<kType>(x[2], x[3]), EncodePair<kType>(x[4], x[5]),
      EncodePair<kType>(x[6], x[7])};
}

__device__ void StoreFloats(std::byte* address, const Fragment<float>& x) {
  reinterpret_cast<float4*>(address)[0] = {x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(address)[1] = {x[4], x[5], x[6], x[7]};
}

// kHasCellPerFragment is whether a fragment has one scale, and not eight.
template <int kBits, bool kHasCellPerFragment>
__global__ void __launch_bounds__(kThreads, 5)
    DequantizeKernel(const __grid_constant__ Tiling tiling,
                     const __grid_constant__ StageArgs batched) {
  __shared__ float numbers[1 << kBits];
  __shared__ __align__(16) float2 cells[kMaxCells];  // A scale and a zero point.
  const auto& [values, zero_point, scale] = tiling.source;
  const Matrix& target = tiling.target;
  uint32_t batch = blockIdx.x;
  const uint32_t tile_column = tiling.across.Take(batch) * kTileLength;
  const uint32_t tile_line = tiling.down.Take(batch) * kTileLines;
  const uint32_t column = tile_column + Lane() * kFragmentSize;
  const uint32_t line = tile_line + Warp() * kLinesPerThread;
  const int lines = column < values.columns.size ? static_cast<int>(values.rows.size - line) : 0;
  const ScaledOffsets offsets(batched.source, batched.target, batch);
  const int64_t target_offset = BatchOffset(batched.target, batched.target, batch);
  // This thread's first fragment, and the distance to its next.
  const auto locate = [&](const Matrix& matrix, int64_t offset, int bits) {
    const int64_t index = offset + line * matrix.rows.stride + column;
    return std::pair(static_cast<std::byte*>(matrix.data) + (index >> 3) * bits,
                     (matrix.rows.stride >> 3) * bits);
  };

  FollowEarlierKernels(target.type == DataType::kFloat32);
  const auto from = locate(values, offsets.values, kBits);
  decltype(LoadCodes<kBits>(nullptr)) codes[kLinesPerThread] = {};
  ForEachIndex<kLinesPerThread>([&](int i) {
    if (i < lines) codes[i] = LoadCodes<kBits>(from.first + i * from.second);
  });

  const int across_log2 = std::countr_zero<uint32_t>(kTileLength) - tiling.cell_length_log2;
  const int count = kTileLines >> tiling.cell_lines_log2 << across_log2;
  for (auto cell = static_cast<int>(threadIdx.x); cell < count; cell += kThreads) {
    const uint32_t row = tile_line + (cell >> across_log2 << tiling.cell_lines_log2);
    const uint32_t at = tile_column + (cell << tiling.cell_length_log2) % kTileLength;
    cells[kHasCellPerFragment ? cell : cell / kTileLength * kTileLength + Shuffled(cell)] = {
        scale.present() ? LoadClamped(scale, offsets.scale, row, at) : 1,
        zero_point.present() ? LoadClamped(zero_point, offsets.zero_point, row, at) : 0};
  }
  if (threadIdx.x < 1 << kBits) numbers[threadIdx.x] = Decode<float>(values.type, threadIdx.x);
  __syncthreads();

  const auto to = locate(target, target_offset, target.type == DataType::kFloat32 ? 32 : 16);
  const auto cell_of = [&](int i, int j) {
    const int row = (Warp() * kLinesPerThread + i) >> tiling.cell_lines_log2 << across_log2;
    const int at = Lane() * kFragmentSize + j;
    return cells[row + (kHasCellPerFragment ? at >> tiling.cell_length_log2 : Shuffled(at))];
  };
  // Where a fragment has eight cells, they are at least as high as this thread's lines.
  Fragment<float2> own;
  if (!kHasCellPerFragment) ForEachIndex([&](int j) { own[j] = cell_of(0, j); });
  const auto convert = [&](auto store) {
    ForEachIndex<kLinesPerThread>([&](int i) {
      if (kHasCellPerFragment) ForEachIndex([&](int j) { own[j] = cell_of(i, 0); });
      Fragment<float> x;
      ForEachIndex([&](int j) {
        x[j] = (numbers[codes[i] >> j * kBits & (1U << kBits) - 1] - own[j].y) * own[j].x;
      });
      if (i < lines) store(to.first + i * to.second, x);
    });
  };
  if (target.type == DataType::kFloat32) return convert(StoreFloats);
  target.type == DataType::kFloat16 ? convert(StoreHalves<DataType::kFloat16>)
                                    : convert(StoreHalves<DataType::kBFloat16>);
}

template <int kBits>
auto LauncherFor(const Tiling& tiling) {
  return tiling.cell_length_log2 > 0
             ? LaunchOverlapped<DequantizeKernel<kBits, true>, Tiling, StageArgs>
             : LaunchOverlapped<DequantizeKernel<kBits, false>, Tiling, StageArgs>;
}

// Of the largest power of two, up to `most`, that no block of either table ends within.
int CellLog2(const Matrix::Axis& scale, const Matrix::Axis& zero_point, int64_t most) {
  for (const Matrix::Axis& axis : {scale, zero_point}) {
    if (axis.stride != 0) most = std::gcd(most, axis.repeat);
  }
  return std::countr_zero(static_cast<uint64_t>(most));
}

bool IsInWholeFragments(const TensorRef& tensor, int line_axis) {
  for (int axis = -tensor.rank; axis < 0; ++axis) {
    const int64_t count = axis == line_axis ? tensor.dim(axis) : tensor.stride(axis);
    if (count % kFragmentSize != 0 && (axis == line_axis || tensor.dim(axis) > 1)) return false;
  }
  return tensor.stride(line_axis) == 1 && reinterpret_cast<uintptr_t>(tensor.data) % 8 == 0;
}

}  // namespace

std::optional<cudaError_t> TryDequantize(const StageArgs& args, LaunchSite site) {
  const TensorRef& codes = args.source.values;
  const TensorRef& whole = args.target;
  const int line_axis = whole.stride(-1) == 1 ? -1 : -2;
  const int bits = BitsOf(codes.type);
  if (bits > 8 || !(IsHalf(whole.type) || whole.type == DataType::kFloat32) ||
      whole.volume() == 0 || whole.dim(-2) != codes.dim(-2) || whole.dim(-1) != codes.dim(-1) ||
      !IsInWholeFragments(codes, line_axis) || !IsInWholeFragments(whole, line_axis)) {
    return std::nullopt;
  }

  Tiling tiling = {.source = ScaledMatrix::Of(args.source, whole, 0),
                   .target = Matrix(whole, whole, 0, whole.dim(-2), whole.dim(-1))};
  if (line_axis == -2) tiling = {tiling.source.Transposed(), tiling.target.Transposed()};
  const auto& [values, zero_point, scale] = tiling.source;
  tiling.across = Extent(CeilDiv(values.columns.size, kTileLength));
  tiling.down = Extent(CeilDiv(values.rows.size, kTileLines));
  tiling.cell_lines_log2 = CellLog2(scale.rows, zero_point.rows, kTileLines);
  tiling.cell_length_log2 = CellLog2(scale.columns, zero_point.columns, kTileLength);
  if (1 << tiling.cell_length_log2 < kFragmentSize) tiling.cell_length_log2 = 0;

  const int64_t tiles = BatchOf(whole) * tiling.down.size() * tiling.across.size();
  if (1 << (tiling.cell_lines_log2 + tiling.cell_length_log2) < kFragmentSize ||
      std::max({tiles, values.rows.size, values.columns.size}) > INT32_MAX) {
    return std::nullopt;
  }
  const auto launch = bits == 4   ? LauncherFor<4>(tiling)
                      : bits == 6 ? LauncherFor<6>(tiling)
                                  : LauncherFor<8>(tiling);
  return launch({static_cast<unsigned>(tiles), kThreads}, site, tiling, args);
}

}  // namespace kernelwire::cuda
