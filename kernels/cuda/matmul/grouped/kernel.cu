// The grouped matmul's product. A block takes one tile of sorted pairs and some columns of their
// group's weights. It computes the transposed product: the weights are mma.sync's 16-row operand,
// widened in registers, and the pairs its 8-column one. Each warp has its own columns and all the
// pairs, so no weight is widened twice. See docs/expert-kernels.md.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/matmul/grouped/grouped.h"
#include "kernels/cuda/matmul/grouped/panel.cuh"
#include "kernels/cuda/matmul/grouped/scales.cuh"
#include "kernels/cuda/matmul/grouped/sort.h"
#include "kernels/cuda/matmul/grouped/widen.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda {
namespace grouped {
namespace {

// Short tiles keep many weights in flight, and tall ones feed the tensor cores. Neither takes more
// than the 99 KiB of shared memory that every GPU has.
template <DataType kTypeOfA, int kBitsOfB, bool kIsTall>
struct Config {
  static constexpr DataType kType = kTypeOfA;
  static constexpr int kBits = kBitsOfB;
  static constexpr bool kIsQuantized = kBits < 16;
  static constexpr int kRows = kIsTall ? 128 : 16;
  static constexpr int kColumns = kIsTall ? 128 : kLeastTileColumns;
  static constexpr int kStages = kIsTall ? (kBits == 4 ? 4 : 3) : (kIsQuantized ? 8 : 5);
  static constexpr int kBlocksPerSm = kIsTall ? 2 : 4;

  static constexpr int kWarpColumns = kColumns / kWarps;
  static constexpr int kColumnTiles = kWarpColumns / 16;
  // Rows are multiplied this many at a time, as far as the tile has any.
  static constexpr int kRowsAtOnce = kIsTall ? 32 : 16;

  using Rows = Panel<16, kRows>;
  using Weights = Panel<kBits, kColumns>;
  using Scales = ScaleLoader<kType, kBits, kColumns>;
  // Transposed: its rows are a warp's columns of c.
  using Accumulators = Accumulator<kColumnTiles, kRows / 16>;

  static constexpr int kStageBytes = Rows::kBytes + Weights::kBytes;
  static constexpr int kResultStride = kColumns + 4;  // Avoids bank conflicts.
  static constexpr int kSharedBytes = std::max(kStages * kStageBytes, kRows * kResultStride * 4);
};

struct NoScales {
  __device__ __forceinline__ void Advance(int /*step*/) const {}
};

template <DataType kType>
using Format = std::integral_constant<DataType, kType>;

// Calls body(format). Types of one width share a kernel, which keeps the build short.
template <typename Config, typename Body>
__device__ __forceinline__ void WithFormat(DataType type, Body body) {
  using enum DataType;
  if constexpr (Config::kBits == 16) {
    body(Format<Config::kType>());
  } else if constexpr (Config::kBits == 4) {
    type == kInt4 ? body(Format<kInt4>()) : body(Format<kFp4E2M1>());
  } else if (type == kInt8) {
    body(Format<kInt8>());
  } else {
    type == kFp8E4M3 ? body(Format<kFp8E4M3>()) : body(Format<kFp8E5M2>());
  }
}

// A warp's weights for half a step. A lane's eight adjacent elements fill its share of two MMAs.
// That permutes K, which is harmless since the rows of a are read in the same way.
template <typename Config>
class WarpWeights {
 public:
  __device__ __forceinline__ WarpWeights(const std::byte* panel, DataType type, int step,
                                         int half) {
    constexpr int kLines = 2 * Config::kColumnTiles;  // Of each lane.
    Codes<Config::kBits> codes[kLines];
    ForEachIndex<kLines>([&](int line) {
      const int first_column = Warp() * Config::kWarpColumns + 8 * line;
      codes[line] = Config::Weights::Read(panel, half, first_column);
      if constexpr (Config::kIsQuantized) {
        scales_[line] = Config::Scales::Of(step, half)[first_column + Lane() / 4];
      }
    });
    WithFormat<Config>(type, [&](auto format) {
      ForEachIndex<4 * kLines>([&](int i) {
        const int line = i / 4;
        const int pair = i % 4;
        fragments_[line / 2][pair / 2].words[2 * (pair % 2) + line % 2] =
            Widener<Config::kType>::template Widen<decltype(format)::value>(codes[line].words, pair,
                                                                            scales_[line].zeros);
      });
    });
  }

  // Adds their product with rows 8 * octet to 8 * octet + 7. Scales apply to its float32 sums, so
  // they round no weight.
  __device__ __forceinline__ void Multiply(const Codes<16>& row, int octet,
                                           typename Config::Accumulators& accumulators) const {
    ForEachIndex<Config::kColumnTiles>([&](int tile) {
      const auto multiply = [&](float* upper, float* lower) {
        MultiplyAdd<Config::kType>(fragments_[tile][0], row.words[0], row.words[1], upper, lower);
        MultiplyAdd<Config::kType>(fragments_[tile][1], row.words[2], row.words[3], upper, lower);
      };
      if constexpr (Config::kIsQuantized) {
        float sums[2][2] = {};
        multiply(sums[0], sums[1]);
        ForEachIndex<4>([&](int i) {
          const int line = 2 * tile + i / 2;
          accumulators.at[line][2 * octet + i % 2] += sums[i / 2][i % 2] * scales_[line].scale;
        });
      } else {
        multiply(&accumulators.at[2 * tile][2 * octet], &accumulators.at[2 * tile + 1][2 * octet]);
      }
    });
  }

 private:
  MmaFragment fragments_[Config::kColumnTiles][2];
  BlockScale scales_[2 * Config::kColumnTiles];
};

template <typename Config>
__device__ __forceinline__ void MultiplyStep(const std::byte* stage, DataType weight_type, int step,
                                             int rows,
                                             typename Config::Accumulators& accumulators) {
  constexpr int kOctets = Config::kRowsAtOnce / 8;
  ForEachIndex<2>([&](int half) {
    const WarpWeights<Config> weights(stage + Config::Rows::kBytes, weight_type, step, half);
    ForEachIndex<Config::kRows / Config::kRowsAtOnce>([&](int part) {
      if (part > 0 && part * Config::kRowsAtOnce >= rows) return;
      ForEachIndex<kOctets>([&](int i) {
        const int octet = part * kOctets + i;
        weights.Multiply(Config::Rows::Read(stage, half, 8 * octet), octet, accumulators);
      });
    });
  });
}

// The accumulators pass through shared memory, so that a thread stores eight columns of one pair.
template <typename Config>
__device__ __forceinline__ void StoreTile(const GroupedMatmulArgs& args, const int32_t* pairs,
                                          RowTile tile, int first_column, float* results,
                                          typename Config::Accumulators& accumulators) {
  using Accumulators = typename Config::Accumulators;
  __syncthreads();  // Every warp has left the stages, which the results overwrite.
  accumulators.ForEach([&](float sum, int r, int c) {
    const int column = Warp() * Config::kWarpColumns + Accumulators::Row(r);
    results[Accumulators::Column(c) * Config::kResultStride + column] = sum;
  });
  __syncthreads();

  constexpr int kThreadsPerRow = Config::kColumns / kFragmentSize;
  const int column = static_cast<int>(threadIdx.x % kThreadsPerRow) * kFragmentSize;
  if (first_column + column >= args.n()) return;
#pragma unroll 1
  for (auto row = static_cast<int>(threadIdx.x / kThreadsPerRow); row < tile.rows;
       row += kThreads / kThreadsPerRow) {
    const auto* sums = reinterpret_cast<float4*>(results + row * Config::kResultStride + column);
    const float4 low = sums[0];
    const float4 high = sums[1];
    args.Write(pairs[row], tile.group, first_column + column,
               Fragment<float>{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
  }
}

template <typename Config>
__global__ void __launch_bounds__(kThreads, Config::kBlocksPerSm)
    GroupedMatmulKernel(const __grid_constant__ GroupedMatmulArgs args, const SortedPairs sorted,
                        unsigned column_tiles) {
  extern __shared__ __align__(128) std::byte stages[];
  constexpr int kStages = Config::kStages;
  const RowTile tile = sorted.tiles[blockIdx.x / column_tiles];
  if (tile.rows == 0) return;
  const int32_t* pairs = sorted.pairs + tile.begin;
  const int first_column = static_cast<int>(blockIdx.x % column_tiles) * Config::kColumns;
  const auto k = static_cast<int>(args.k());
  const int steps = CeilDiv(k, kStepK);

  const TensorRef& b = args.b.values;
  const typename Config::Weights::Loader weights([&](int line) -> const std::byte* {
    const int column = first_column + line;
    if (column >= args.n()) return nullptr;
    const int64_t offset = tile.group * b.strides[0] + column * b.strides[2];
    return static_cast<const std::byte*>(b.data) + offset * Config::kBits / 8;
  });
  const typename Config::Rows::Loader rows([&](int line) -> const std::byte* {
    if (line >= tile.rows) return nullptr;
    return static_cast<const std::byte*>(args.a.data) + 2 * args.Input(pairs[line]).offset;
  });
  const auto stage_of = [&](int step) {
    return stages + static_cast<unsigned>(step) % kStages * Config::kStageBytes;
  };
  // Every step is one group of copies, even past the end, so that waits can count them.
  const auto load = [&](int step) {
    if (step < steps) {
      weights.Load(stage_of(step) + Config::Rows::kBytes, step, k);
      rows.Load(stage_of(step), step, k);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) load(step);
  auto scales = [&] {
    if constexpr (Config::kIsQuantized) {
      return typename Config::Scales(args.Weights(tile.group), first_column);
    } else {
      return NoScales();
    }
  }();
  typename Config::Accumulators accumulators;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();  // This step has arrived, and every warp has left the one before.
    load(step + kStages - 1);
    scales.Advance(step + 1);
    MultiplyStep<Config>(stage_of(step), b.type, step, tile.rows, accumulators);
  }
  StoreTile<Config>(args, pairs, tile, first_column, reinterpret_cast<float*>(stages),
                    accumulators);
}

template <typename Config>
cudaError_t Launch(const GroupedMatmulArgs& args, int32_t* scratch, cudaStream_t stream) {
  const auto kernel = GroupedMatmulKernel<Config>;
  const SortedPairs sorted(args, Config::kRows, scratch);
  cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           Config::kSharedBytes);
  if (error == cudaSuccess) error = LaunchSortPairs(args, sorted, stream);
  if (error != cudaSuccess) return error;
  const auto column_tiles = static_cast<unsigned>(CeilDiv(args.n(), Config::kColumns));
  kernel<<<sorted.tile_count * column_tiles, kThreads, Config::kSharedBytes, stream>>>(
      args, sorted, column_tiles);
  return cudaGetLastError();
}

template <DataType kType, bool kIsTall>
auto LauncherFor(int bits) {
  if (bits == 4) return Launch<Config<kType, 4, kIsTall>>;
  return bits == 8 ? Launch<Config<kType, 8, kIsTall>> : Launch<Config<kType, 16, kIsTall>>;
}

template <DataType kType>
auto LauncherFor(const GroupedMatmulArgs& args) {
  // Up to this mean, most groups fit one short tile, and so have their weights read once.
  constexpr int64_t kMostShortRows = 12;
  const int bits = BitsOf(args.b.values.type);
  return args.pairs() > kMostShortRows * args.count() ? LauncherFor<kType, true>(bits)
                                                      : LauncherFor<kType, false>(bits);
}

}  // namespace
}  // namespace grouped

cudaError_t LaunchGroupedMatmul(const GroupedMatmulArgs& args, int32_t* scratch,
                                cudaStream_t stream) {
  const auto launch = args.a.type == DataType::kFloat16
                          ? grouped::LauncherFor<DataType::kFloat16>(args)
                          : grouped::LauncherFor<DataType::kBFloat16>(args);
  return launch(args, scratch, stream);
}

}  // namespace kernelwire::cuda
