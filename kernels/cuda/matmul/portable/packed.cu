// A block multiplies a tile of rows by 128 columns of quantized weights, over one range of K. As in
// the grouped kernel, the weights are mma.sync's 16-row operand, and each warp widens its own
// columns in registers. See docs/portable-matmul.md.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/matmul/portable/batch_offset.cuh"
#include "kernels/cuda/matmul/portable/packed.h"
#include "kernels/cuda/matmul/portable/packed_epilogue.cuh"
#include "kernels/cuda/matmul/portable/packed_panel.cuh"
#include "kernels/cuda/matmul/portable/packed_scales.cuh"
#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {
namespace packed {
namespace {

// No block takes more than the 99 KiB of shared memory that every GPU has.
template <DataType kTypeOfA, int kBitsOfB, int kRowsOfTile>
struct Config {
  static constexpr DataType kType = kTypeOfA;
  static constexpr int kBits = kBitsOfB;
  static constexpr int kRows = kRowsOfTile;
  using Rows = LinePanel<16, kRows>;
  using Weights = WeightPanel<kBits>;
  // Transposed: its rows are a lane's lines.
  using Accumulators = Accumulator<kLines / 2, kRows / 16>;

  static constexpr int kBlocksPerSm = kRows <= 16 ? 4 : kRows <= 48 ? 3 : 2;
  static constexpr int kStageBytes = Rows::kBytes + Weights::kBytes;
  static constexpr int kStages = (168 << 10) / kBlocksPerSm / kStageBytes;
  // At the end the sums take the stages' place.
  static constexpr int kSharedBytes = std::max<int>(kStages * kStageBytes, kRows * sizeof(SumRow));
};

// Reading a parameter for the first time takes as long as a load from memory, so those that every
// block needs are few and adjacent.
struct Params {
  // A block's x counts these, the fastest first, and then the batch. So blocks that share weights
  // run together. Its y is its split of K.
  Extent row_tiles;
  Extent column_tiles;
  int m;
  int n;
  int k;
  int split_k;
  const std::byte* a;
  const std::byte* b;
  int64_t a_stride_bytes;
  int64_t b_stride_bytes;
  int64_t split_stride;
  DataType b_type;
  bool is_k_major;
  Scales scales;
  Output output;
  MatmulArgs batched;
};

// A warp's weights for half a step, widened and scaled. A lane's eight adjacent elements fill its
// share of two MMAs. That permutes K, which is harmless since the rows of a are read in the same
// way.
template <typename Config>
class WarpWeights {
  static constexpr DataType kType = Config::kType;

 public:
  __device__ __forceinline__ WarpWeights(const std::byte* stage, const Params& params,
                                         const ScaleTable<kType, Config::kBits>& table, int k,
                                         int half) {
    using enum DataType;
    GroupScale<kType> scales[kLines];
    const GroupScale<kType>* group = table.Of(k + half * kHalfK + Lane() % 4 * 8);
    ForEachIndex<kLines>([&](int line) {
      scales[line] = group[32 * Warp() + Config::Weights::Column(line, Lane() / 4)];
    });
    auto codes = Config::Weights::Read(stage + Config::Rows::kBytes, half, params.is_k_major);

    const auto widen = [&]<DataType kFrom>(Format<kFrom>) {
      ForEachIndex<kLines>([&](int line) {
        if constexpr (kFrom == kInt8) {
          for (uint32_t& word : codes[line].words) word ^= params.scales.flip;
        }
        pairs_[line] = Widen<kFrom, kType>(codes[line], scales[line].zeros);
      });
    };
    if constexpr (Config::kBits == 4) {
      params.b_type == kInt4 ? widen(Format<kInt4>()) : widen(Format<kFp4E2M1>());
    } else if (params.b_type == kFp8E4M3) {
      widen(Format<kFp8E4M3>());
    } else {
      params.b_type == kFp8E5M2 ? widen(Format<kFp8E5M2>()) : widen(Format<kInt8>());
    }

    const auto scale = [&](auto fits) {
      ForEachIndex<kLines>([&](int line) {
        ForEachIndex<4>([&](int i) {
          uint32_t& pair = pairs_[line][i];
          pair = scales[line].template Apply<decltype(fits)::value>(pair);
        });
      });
    };
    params.scales.fit ? scale(std::true_type()) : scale(std::false_type());
  }

  __device__ __forceinline__ void Multiply(const std::byte* rows, int half,
                                           typename Config::Accumulators& sums) const {
    ForEachIndex<Config::kRows / 8>([&](int octet) {
      const Codes<16> row = Config::Rows::Read(rows, half, 8 * octet);
      ForEachIndex<4>([&](int i) {
        const int line = i % 2 * 2;
        const int pair = i / 2 * 2;
        const Pairs& upper = pairs_[line];
        const Pairs& lower = pairs_[line + 1];
        MultiplyAdd<kType>({upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]},
                           row.words[pair], row.words[pair + 1], &sums.at[line][2 * octet],
                           &sums.at[line + 1][2 * octet]);
      });
    });
  }

 private:
  template <DataType kFrom>
  struct Format {};

  Pairs pairs_[kLines];
};

template <typename Config>
__global__ void __launch_bounds__(kThreads, Config::kBlocksPerSm)
    PackedMatmulKernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte stages[];
  constexpr int kStages = Config::kStages;
  constexpr int kBits = Config::kBits;
  uint32_t batch = blockIdx.x;
  const int first_row = params.row_tiles.Take(batch) * Config::kRows;
  const int first_column = params.column_tiles.Take(batch) * kTileColumns;
  const int first_k = blockIdx.y * params.split_k;
  const int end_k = min(first_k + params.split_k, params.k);
  const TensorRef& whole = params.batched.output.c;
  const ScaledOffsets offsets(params.batched.b, whole, batch);
  const int64_t a_offset = BatchOffset(params.batched.a.values, whole, batch);
  const int64_t c_offset = BatchOffset(whole, whole, batch);

  const int line = params.is_k_major ? first_column : first_k;
  const uint64_t in_line = offsets.values + (params.is_k_major ? first_k : first_column);
  auto weights = Config::Weights::CopierOf(
      params.b + line * params.b_stride_bytes + in_line * kBits / 8, params.b_stride_bytes,
      params.is_k_major, params.n - first_column, end_k - first_k);
  auto rows = Config::Rows::CopierOf(
      params.a + first_row * params.a_stride_bytes + 2 * (a_offset + first_k),
      params.a_stride_bytes, params.m - first_row, end_k - first_k, [](int slot) { return slot; });
  // Every step is one group of copies, even past the end, so that waits can count them.
  const auto load = [&](int offset) {
    const auto stage = static_cast<uint32_t>(__cvta_generic_to_shared(stages)) + offset;
    weights.CopyNextStep(stage + Config::Rows::kBytes);
    rows.CopyNextStep(stage);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  FollowEarlierKernels(params.output.is_float32 && params.split_stride == 0);
  const Scales& scales = params.scales;
  const uint32_t own_column = min(first_column + static_cast<int>(threadIdx.x), params.n - 1);
  ScaleTable<Config::kType, kBits> table(scales, offsets.scale + scales.scale.Offset(own_column),
                                         offsets.zero_point + scales.zero_point.Offset(own_column),
                                         first_k);
  int vacant = 0;  // The offset of the stage that is filled next.
#pragma unroll 1
  for (; vacant < (kStages - 1) * Config::kStageBytes; vacant += Config::kStageBytes) load(vacant);

  typename Config::Accumulators sums;
#pragma unroll 1
  for (int k = first_k; k < end_k; k += kStepK) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();  // This step has arrived, and every warp has left the one before.
    table.Reach(k);
    const int current =
        vacant == (kStages - 1) * Config::kStageBytes ? 0 : vacant + Config::kStageBytes;
    ForEachIndex<2>([&](int half) {
      const WarpWeights<Config> widened(stages + current, params, table, k, half);
      if (half == 0) load(vacant);  // Here its arithmetic hides behind the tensor cores.
      widened.Multiply(stages + current, half, sums);
    });
    vacant = current;
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  auto* sum_rows = reinterpret_cast<SumRow*>(stages);
  PublishSums<Config>(sums, sum_rows);
  const int64_t corner = c_offset + first_row * params.output.row_stride + first_column;
  FinishTile<Config::kType>(params.output,
                            {.corner = blockIdx.y * params.split_stride + corner,
                             .first_column = first_column,
                             .rows = min(params.m - first_row, Config::kRows),
                             .columns = params.n - first_column},
                            sum_rows);
}

template <typename Config>
cudaError_t Launch(const Params& params, GridShape grid, LaunchSite site) {
  constexpr auto kKernel = PackedMatmulKernel<Config>;
  const cudaError_t error = cudaFuncSetAttribute(
      kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Config::kSharedBytes);
  if (error != cudaSuccess) return error;
  grid.shared_bytes = Config::kSharedBytes;
  return LaunchOverlapped<kKernel>(grid, site, params);
}

template <DataType kType, size_t kIndex = 0>
auto LauncherFor(int bits, int tile_rows) -> cudaError_t (*)(const Params&, GridShape, LaunchSite) {
  constexpr int kRows = kTileRows[kIndex];
  if constexpr (kIndex + 1 < kTileRows.size()) {
    if (tile_rows > kRows) return LauncherFor<kType, kIndex + 1>(bits, tile_rows);
  }
  return bits == 4 ? Launch<Config<kType, 4, kRows>> : Launch<Config<kType, 8, kRows>>;
}

bool HasClusters() {
  return HasHopperCode<PackedMatmulKernel<Config<DataType::kBFloat16, 4, kTileRows[0]>>>();
}

Scales ScalesOf(const ScaledMatrix& b, DataType a_type) {
  using enum DataType;
  int64_t group = kMaxSize;
  for (const Matrix::Axis& axis : {b.scale.rows, b.zero_point.rows}) {
    if (axis.stride != 0) group = axis.repeat;
  }
  const DataType type = b.scale.type;
  return {.scale = Table(b.scale),
          .zero_point = Table(b.zero_point),
          .group_log2 = std::countr_zero(static_cast<uint64_t>(group)),
          .last_group = static_cast<uint32_t>((b.values.rows.size - 1) / group),
          .flip = b.values.type == kUint8 ? 0x80808080 : 0,
          .fit = type == a_type || type == kUnset || type == kFp8E4M3 ||
                 (type == kFp8E8M0 && a_type == kBFloat16)};
}

}  // namespace
}  // namespace packed

cudaError_t LaunchPackedMatmul(const MatmulArgs& unfolded, packed::Tiling tiling,
                               int64_t split_stride, LaunchSite site) {
  const MatmulArgs args = WithBatchFoldedIntoRows(unfolded);
  const TensorRef& a = args.a.values;
  const TensorRef& b = args.b.values;
  const TensorRef& c = args.output.c;
  const int tile_rows = packed::TileRows(args.m(), tiling.tile_rows);
  // A build without code for sm_90 has no clusters there.
  const unsigned splits = split_stride != 0 || packed::HasClusters() ? tiling.splits : 1;
  const bool is_k_major = b.stride(-2) == 1;
  const packed::Params params = {
      .row_tiles = Extent(CeilDiv(args.m(), tile_rows)),
      .column_tiles = Extent(CeilDiv(args.n(), packed::kTileColumns)),
      .m = static_cast<int>(args.m()),
      .n = static_cast<int>(args.n()),
      .k = static_cast<int>(args.k()),
      .split_k = static_cast<int>(RoundUp(CeilDiv<int64_t>(args.k(), splits), packed::kStepK)),
      .a = static_cast<const std::byte*>(a.data),
      .b = static_cast<const std::byte*>(b.data),
      .a_stride_bytes = BytesOf(a.type, a.stride(-2)),
      .b_stride_bytes = BytesOf(b.type, b.stride(is_k_major ? -1 : -2)),
      .split_stride = split_stride,
      .b_type = b.type,
      .is_k_major = is_k_major,
      .scales = packed::ScalesOf(ScaledMatrix::Of(args.b, c, 0), a.type),
      .output = {.c = c.data,
                 .bias = args.output.bias.data,
                 .residual = args.output.residual,
                 .row_stride = c.stride(-2),
                 .is_float32 = c.type == DataType::kFloat32,
                 .epilogue = args.output.epilogue},
      .batched = args};
  const auto launch = a.type == DataType::kFloat16
                          ? packed::LauncherFor<DataType::kFloat16>(BitsOf(b.type), tile_rows)
                          : packed::LauncherFor<DataType::kBFloat16>(BitsOf(b.type), tile_rows);
  const int64_t tiles = params.row_tiles.size() * params.column_tiles.size();
  return launch(params,
                {.blocks = {static_cast<unsigned>(BatchOf(c) * tiles), splits},
                 .threads = packed::kThreads,
                 .cluster_blocks = split_stride == 0 ? splits : 1},
                site);
}

}  // namespace kernelwire::cuda
