// The kernel for a linear layer with one row. It is bound by memory, and often by the wait between
// two kernels. docs/matmul-kernels.md explains it.

#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/gemv/gemv.h"
#include "kernels/cuda/matmul/hopper/gemv/launch.cuh"
#include "kernels/cuda/matmul/hopper/gemv/worker.cuh"
#include "kernels/cuda/matmul/hopper/pair_epilogue.cuh"

namespace kernelwire::cuda::hopper {
namespace gemv {
namespace {

// The weights of a pair's first or second column.
struct Half {
  static Half Of(const Weights& weights, DataType type) {
    const auto stride = static_cast<uint32_t>(BytesOf(type, weights.column_stride));
    return {.values = {static_cast<const uint8_t*>(weights.values), stride},
            .scales = Table::Of(weights.scale),
            .zero_points = Table::Of(weights.zero_point)};
  }

  Table values, scales, zero_points;
};

struct Arguments {
  bool starts_early;  // Whether the weights are fetched before the earlier kernels have ended.
  Pairing pairing;
  Half halves[2];
  Plan plan;
  Linear linear;
};

template <typename Format>
struct Layer {
  CUTE_DEVICE LaneColumns ColumnsOf(uint32_t strip) const {
    const int2 pair =
        arguments.pairing.ColumnsOf((first_strip + strip) * kStripPairs + LaneColumns::Pair());
    const auto& [first, second] = arguments.halves;
    const auto values = [](const Table& table, uint32_t column) {
      return table.data + uint64_t{column} * table.column_stride;
    };
    const Half& own = arguments.halves[LaneColumns::Half()];
    const uint32_t column = LaneColumns::Half() == 0 ? pair.x : pair.y;
    const auto factors = [&](const Table& table, int per_byte) {
      const uint32_t index = Format::kBits == 8 ? column >> table.column_shift : column;
      return reinterpret_cast<uint64_t>(table.data) * per_byte + index * table.column_stride;
    };
    return {.weights = {values(first.values, pair.x), values(second.values, pair.y)},
            .scales = factors(own.scales, 1),
            .zero_points = factors(own.zero_points, 2)};
  }

  CUTE_DEVICE static uint32_t RowOf(uint32_t /*strip*/) { return 0; }

  const Arguments& arguments;
  uint32_t first_strip;
};

template <typename Format>
__global__ void __launch_bounds__(kThreads, 2) Gemv(const __grid_constant__ Arguments arguments) {
  __shared__ Shared<Format> shared;
  const Plan& plan = arguments.plan;
  const Schedule schedule(plan);
  const Activations<Format> activations(plan, shared.activations);
  AdmitNextKernel();
  if (!arguments.starts_early) AwaitEarlierKernels();

  if (Uniform(Warp()) < kWorkerWarps) {
    TakeRegisters();
    const Layer<Format> layer = {arguments, schedule.first_strip};
    Worker<Format, Layer<Format>> worker(plan, layer, shared);
    worker.Start();
    activations.Pad();
    SetUp::Wait();
    return worker.Run();
  }

  GiveRegisters();
  const bool fetches = threadIdx.x >= kThreads - kWarpSize;
  if (fetches) activations.FetchScale();
  SetUp::Arrive();
  AwaitEarlierKernels();
  if (fetches) activations.FetchRows();

  const OwnPair<Format> own(plan, schedule, shared.sums);
  const int pair = schedule.first_strip * kStripPairs + own.Finisher();
  const bool writes = own.exists() && pair < arguments.pairing.pairs;
  const PairEpilogue epilogue(arguments.linear, arguments.pairing, /*row=*/0,
                              writes ? pair : schedule.first_strip * kStripPairs);
  const float factor = activations.DeferredFactor();
  Summed::Wait();
  if (writes) epilogue.Write(own.Sums(factor));
}

Factors FactorsOf(const Linear& linear, const Arguments& arguments, DataType type,
                  Table Half::* member) {
  Factors factors = {.type = type,
                     .blocks = linear.k / linear.block_k,
                     .block_stride = (arguments.halves[0].*member).block_stride};
  for (const Half& half : arguments.halves) {
    const Table& table = half.*member;
    factors.starts |= reinterpret_cast<uint64_t>(table.data) << (type == DataType::kInt4);
    factors.starts |= table.column_stride;
    const int64_t last = int64_t{(linear.columns - 1) >> table.column_shift} * table.column_stride +
                         (factors.blocks - 1) * table.block_stride;
    const int64_t bytes = type == DataType::kInt4 ? last / 2 + 1 : last + BitsOf(type) / 8;
    factors.ends |= reinterpret_cast<uint64_t>(table.data) + bytes;
  }
  return factors;
}

template <typename Format>
cudaError_t Run(const Linear& linear, const Launch& launch) {
  const Pairing pairing = Pairing::Of(linear);
  const Weights& weights = linear.weights;
  Arguments arguments = {
      .starts_early = launch.dependent && linear.weights_are_constant,
      .pairing = pairing,
      .halves = {Half::Of(weights, linear.weight_type),
                 Half::Of(pairing.gated ? linear.up : weights, linear.weight_type)},
      .linear = linear};
  const Product product = {
      .tiles = CeilDiv(pairing.pairs, kStripPairs),
      .a = linear.a,
      .k = linear.k,
      .column_stride = arguments.halves[0].values.column_stride,
      .norm = linear.norm,
      .scales = FactorsOf(linear, arguments, weights.scale.type, &Half::scales),
      .zero_points = FactorsOf(linear, arguments, weights.zero_point.type, &Half::zero_points),
      .starts_early = arguments.starts_early};
  const Grid grid = MakePlan<Format, Layer<Format>>(product, launch, arguments.plan);
  return LaunchKernel<Gemv<Format>>(grid, launch, arguments);
}

template <DataType kType>
auto* ForWeights(const Linear& linear) {
  using enum DataType;
  const bool is_small = linear.block_k < std::min(linear.k, 2 * kChunkBytes);
  switch (linear.weight_type) {
    case kInt4:
      return is_small ? Run<Format<kType, kInt4, /*kSmallBlocks=*/true>>
                      : Run<Format<kType, kInt4>>;
    case kFp4E2M1:
      return Run<Format<kType, kFp4E2M1, /*kSmallBlocks=*/true>>;
    case kInt8:
      return Run<Format<kType, kInt8>>;
    case kFp8E4M3:
      return Run<Format<kType, kFp8E4M3>>;
    default:
      return Run<Format<kType, kType>>;
  }
}

}  // namespace
}  // namespace gemv

cudaError_t LaunchGemv(const Linear& linear, const Launch& launch) {
  auto* const run = linear.a.type == DataType::kFloat16
                        ? gemv::ForWeights<DataType::kFloat16>(linear)
                        : gemv::ForWeights<DataType::kBFloat16>(linear);
  return run(linear, launch);
}

}  // namespace kernelwire::cuda::hopper
