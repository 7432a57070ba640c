// An expert layer's product for one token, from the parts of the GEMV kernel.
// docs/expert-kernels.md explains it.
//
// In the first product, a pair of columns is a gate and its `up`. In the second, a tile has the
// same eight columns of each slot's expert, so that one block can sum them.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/grouped/hopper/experts.h"
#include "kernels/cuda/matmul/grouped/hopper/factor_table.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gate.cuh"
#include "kernels/cuda/matmul/grouped/hopper/top_experts.cuh"
#include "kernels/cuda/matmul/hopper/gemv/launch.cuh"
#include "kernels/cuda/matmul/hopper/gemv/worker.cuh"

namespace kernelwire::cuda::hopper {
namespace gemv {
namespace {

using grouped::Choice;
using grouped::FactorTable;

static_assert(ExpertGemv::kMaxSlots <= kMaxStrips);

struct Arguments {
  bool starts_early;
  bool gated;
  TopExperts top;  // Without logits, the ids and weights are read instead.
  const void* ids;
  DataType id_type;
  int64_t id_stride;
  Rows weights;
  FaultSink faults;
  int32_t experts;
  uint32_t slots;
  uint32_t columns;  // Of c.

  const uint8_t* b;
  int64_t expert_stride;  // In bytes, like the next.
  int64_t column_stride;
  FactorTable scales;
  FactorTable zero_points;
  Plan plan;

  Rows bias;  // A row for each expert.
  int64_t bias_column_stride;
  SwishGate gate;
  Rows residual;
  Rows c;
};

// Lane i gets slot i.
CUTE_DEVICE Choice Choose(const Arguments& arguments) {
  const int experts = arguments.experts;
  const int slots = arguments.slots;
  if (arguments.top.logits.data != nullptr) {
    constexpr int kMost = TopExperts::kMaxExperts / kWarpSize;
    return experts <= 4 * kWarpSize
               ? grouped::ChooseExperts<4>(arguments.top, /*token=*/0, experts, slots)
               : grouped::ChooseExperts<kMost>(arguments.top, /*token=*/0, experts, slots);
  }
  const int slot = min(Lane(), slots - 1);
  const uint32_t weight = FetchCode(arguments.weights, slot);
  const int64_t id = LoadIndex(arguments.ids, arguments.id_type, slot * arguments.id_stride);
  // A bad id fails the call and counts as 0.
  const bool is_valid = arguments.faults.Check(IndexKind::kIndex, id, 0, experts - 1);
  return {is_valid ? static_cast<int>(id) : 0, Decode(arguments.weights, weight)};
}

struct Strip {
  CUTE_DEVICE static Strip At(const Arguments& arguments, uint32_t index) {
    if (!arguments.gated)
      return {.slot = index % arguments.slots, .column = index / arguments.slots * kStripColumns};
    const uint32_t column = index * kStripPairs;
    return {.slot = column / arguments.columns, .column = column % arguments.columns};
  }

  CUTE_DEVICE uint2 ColumnsOf(const Arguments& arguments, uint32_t pair) const {
    return arguments.gated ? uint2{column + pair, column + pair + arguments.columns}
                           : uint2{column + 2 * pair, column + 2 * pair + 1};
  }

  uint32_t slot;
  uint32_t column;  // Its first, among the expert's.
  uint32_t expert;
  float weight;
};

template <typename Format>
struct ChosenExperts {
  CUTE_DEVICE LaneColumns ColumnsOf(uint32_t index) const {
    const Strip strip = strips[index];
    const uint2 pair = strip.ColumnsOf(arguments, LaneColumns::Pair());
    const uint8_t* const matrix = arguments.b + strip.expert * arguments.expert_stride;
    const auto factors = [&](const FactorTable& table, int per_byte) {
      return reinterpret_cast<uint64_t>(table.data) * per_byte +
             table.StartOf(strip.expert, LaneColumns::Half() == 0 ? pair.x : pair.y);
    };
    return {.weights = {matrix + pair.x * arguments.column_stride,
                        matrix + pair.y * arguments.column_stride},
            .scales = factors(arguments.scales, 1),
            .zero_points = factors(arguments.zero_points, Format::kBits == 4 ? 2 : 1)};
  }

  CUTE_DEVICE uint32_t RowOf(uint32_t index) const {
    return arguments.plan.rows == 1 ? 0 : strips[index].slot;
  }

  const Arguments& arguments;
  const Strip* strips;
};

// The finishers' part, once the experts are chosen: the bias, and then the gate, or else the
// weighted sum in the order of the slots.
template <typename Format>
CUTE_DEVICE void Finish(const Arguments& arguments, const OwnPair<Format>& own,
                        const Activations<Format>& activations, const Strip* strips) {
  __shared__ float2 terms[kMaxStrips][kStripPairs];
  const Strip strip = strips[own.strip()];
  const uint2 pair = strip.ColumnsOf(arguments, own.number());
  const auto load = [&](const Rows& rows, int64_t first, int64_t stride) -> float2 {
    if (rows.data == nullptr) return {};
    const uint32_t x = FetchCode(rows, first + pair.x * stride);
    const uint32_t y = FetchCode(rows, first + pair.y * stride);
    return {Decode(rows, x), Decode(rows, y)};
  };
  const float2 bias =
      load(arguments.bias, strip.expert * arguments.bias.stride, arguments.bias_column_stride);
  const float2 residual = load(arguments.residual, 0, 1);
  const Rows& c = arguments.c;
  const float factor = activations.DeferredFactor();

  Summed::Wait();
  const float2 sums = own.Sums(factor);
  const float2 term = {sums.x + bias.x, sums.y + bias.y};
  if (arguments.gated) {
    if (!own.exists()) return;
    return StoreNumber(c, strip.slot * c.stride + pair.x,
                       grouped::Apply(arguments.gate, term.x, term.y));
  }
  terms[own.strip()][own.number()] = term;
  AllFinishers::Wait();
  if (!own.exists() || strip.slot != 0) return;
  float2 sum = {};
#pragma unroll 4
  for (uint32_t index = own.strip(); index < own.strip() + arguments.slots; ++index) {
    const float2 next = terms[index][own.number()];
    sum = {fmaf(next.x, strips[index].weight, sum.x), fmaf(next.y, strips[index].weight, sum.y)};
  }
  StoreNumber(c, pair.x, sum.x + residual.x);
  StoreNumber(c, pair.y, sum.y + residual.y);
}

template <typename Format>
__global__ void __launch_bounds__(kThreads, 2)
    ExpertGemvKernel(const __grid_constant__ Arguments arguments) {
  __shared__ Shared<Format> shared;
  __shared__ __align__(16) Strip strips[kMaxStrips];
  const Plan& plan = arguments.plan;
  const Activations<Format> activations(plan, shared.activations);
  const int warp = Uniform(Warp());

  if (warp < kWorkerWarps) {
    TakeRegisters();
    const ChosenExperts<Format> experts = {arguments, strips};
    Worker<Format, ChosenExperts<Format>> worker(plan, experts, shared);
    activations.Pad();
    SetUp::Wait();
    worker.Start();
    return worker.Run();
  }

  GiveRegisters();
  const Schedule schedule(plan);
  Strip strip = Strip::At(arguments, schedule.first_strip + min(Lane() + 0U, schedule.strips - 1));
  const bool chooses = warp == kWorkerWarps;
  const bool fetches = warp == kWorkerWarps + 1;
  if (!arguments.starts_early) AwaitEarlierKernels();
  if (chooses) {
    const Choice choice = Choose(arguments);
    strip.expert = __shfl_sync(~0U, choice.expert, strip.slot);
    strip.weight = __shfl_sync(~0U, choice.weight, strip.slot);
    strips[Lane()] = strip;
  }
  if (fetches) activations.FetchScale();
  SetUp::Arrive();
  AwaitEarlierKernels();
  if (fetches) activations.FetchRows();
  // Only after the wait, so that the second product can choose at once.
  AdmitNextKernel();
  const OwnPair<Format> own(plan, schedule, shared.sums);
  AllFinishers::Wait();
  Finish(arguments, own, activations, strips);
}

Factors FactorsOf(const TensorRef& tensor, const FactorTable& table) {
  if (tensor.data == nullptr) return {};
  int64_t extent = 1;
  for (int axis = 0; axis < tensor.rank; ++axis)
    extent += (tensor.dim(axis) - 1) * tensor.stride(axis);
  return {.type = tensor.type,
          .blocks = tensor.rank < 2 ? 1 : tensor.dim(-2),
          .block_stride = table.block_stride,
          .starts = reinterpret_cast<uint64_t>(table.data) << (tensor.type == DataType::kInt4) |
                    table.experts.stride | table.columns.stride,
          .ends = reinterpret_cast<uint64_t>(tensor.data) + BytesOf(tensor.type, extent)};
}

Arguments ArgumentsOf(const ExpertGemv& gemv) {
  const GroupedProduct& product = gemv.product;
  const TensorRef& b = product.b.values;
  const TensorRef& bias = product.bias;
  const bool gated = product.gate.has_value();
  TopExperts top = gemv.top.value_or(TopExperts());
  if (gated) top.softmax = false;  // Only the sum needs the weights.
  return {.starts_early = !gated && product.weights_are_constant,
          .gated = gated,
          .top = top,
          .ids = gemv.ids.data,
          .id_type = gemv.ids.type,
          .id_stride = gemv.ids.strides[1],
          .weights = gemv.weights,
          .faults = gemv.faults,
          .experts = static_cast<int32_t>(b.dim(0)),
          .slots = static_cast<uint32_t>(gemv.slots),
          .columns = static_cast<uint32_t>(gated ? b.dim(2) / 2 : b.dim(2)),
          .b = static_cast<const uint8_t*>(b.data),
          .expert_stride = BytesOf(b.type, b.stride(0)),
          .column_stride = BytesOf(b.type, b.stride(2)),
          .scales = FactorTable::Of(product.b.scale, b),
          .zero_points = FactorTable::Of(product.b.zero_point, b),
          .bias = {.data = bias.data, .type = bias.type, .stride = bias.strides[0]},
          .bias_column_stride = bias.strides[1],
          .gate = product.gate.value_or(SwishGate()),
          .residual = gemv.residual,
          .c = product.c};
}

template <typename Format>
cudaError_t Run(const ExpertGemv& gemv, const Launch& launch) {
  Arguments arguments = ArgumentsOf(gemv);
  const auto& b = gemv.product.b;
  const PairRows& a = gemv.product.a;
  const int columns = arguments.columns;
  const Product product = {
      .tiles = arguments.gated ? gemv.slots * columns / kStripPairs : columns / kStripColumns,
      .tile_strips = arguments.gated ? 1 : gemv.slots,
      .a = {.data = a.data, .stride = a.slot_stride},
      .rows = a.slot_stride == 0 ? 1 : gemv.slots,
      .k = static_cast<int>(b.values.dim(1)),
      .column_stride = arguments.column_stride,
      .norm = gemv.norm,
      .scales = FactorsOf(b.scale, arguments.scales),
      .zero_points = FactorsOf(b.zero_point, arguments.zero_points),
      .starts_early = arguments.starts_early,
      .follows_gemv = !arguments.gated};
  const Grid grid = MakePlan<Format, ChosenExperts<Format>>(product, launch, arguments.plan);
  return LaunchKernel<ExpertGemvKernel<Format>>(grid, launch, arguments);
}

template <DataType kType>
auto* ForWeightType(DataType type) {
  using enum DataType;
  constexpr bool kSmallBlocks = true;
  if (type == kInt4) return Run<Format<kType, kInt4, kSmallBlocks>>;
  if (type == kInt8) return Run<Format<kType, kInt8, kSmallBlocks>>;
  if (type == kFp8E4M3) return Run<Format<kType, kFp8E4M3, kSmallBlocks>>;
  if (type == kFp4E2M1) return Run<Format<kType, kFp4E2M1, kSmallBlocks>>;
  return Run<Format<kType, kType>>;
}

}  // namespace
}  // namespace gemv

cudaError_t LaunchExpertGemv(const ExpertGemv& gemv, const Launch& launch) {
  const DataType weight_type = gemv.product.b.values.type;
  auto* const run = gemv.product.type == DataType::kFloat16
                        ? gemv::ForWeightType<DataType::kFloat16>(weight_type)
                        : gemv::ForWeightType<DataType::kBFloat16>(weight_type);
  return run(gemv, launch);
}

}  // namespace kernelwire::cuda::hopper
