// An expert layer's product for one token. docs/expert-kernels.md explains it.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/activations.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/epilogue.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/mainloop.cuh"
#include "kernels/cuda/matmul/grouped/hopper/top_experts.cuh"

namespace kernelwire::cuda::hopper {
namespace grouped::gemv {
namespace {

// Over half of an SM's shared memory, so that no SM takes two such blocks.
constexpr int kExclusiveBytes = kMaxSharedBytes / 2 - sizeof(Shared) + 1024;

// Lane i gets slot i.
CUTE_DEVICE Choice Choose(const Arguments& arguments) {
  const int experts = arguments.experts;
  if (arguments.top.logits.data != nullptr) {
    constexpr int kMost = TopExperts::kMaxExperts / kWarpSize;
    return experts <= 4 * kWarpSize
               ? ChooseExperts<4>(arguments.top, /*token=*/0, experts, arguments.slots)
               : ChooseExperts<kMost>(arguments.top, /*token=*/0, experts, arguments.slots);
  }
  const int slot = min(Lane(), arguments.slots - 1);
  const uint32_t weight = FetchCode(arguments.weights, slot);
  const int64_t id = LoadIndex(arguments.ids, arguments.id_type, slot * arguments.id_stride);
  // A bad id fails the call and counts as 0.
  const bool is_valid = arguments.faults.Check(IndexKind::kIndex, id, 0, experts - 1);
  return {is_valid ? static_cast<int>(id) : 0, Decode(arguments.weights, weight)};
}

template <typename Format>
__global__ void __launch_bounds__(kThreads, 2)
    ExpertGemvKernel(const __grid_constant__ Arguments arguments) {
  __shared__ Shared shared;
  const Schedule schedule(arguments);
  if (threadIdx.x < kMaxStrips) {
    shared.strips[threadIdx.x] =
        schedule.StripAt(arguments, min(static_cast<int>(threadIdx.x), schedule.strips - 1));
  }
  const Activations<Format> activations(arguments);
  Mainloop<Format> mainloop(arguments, schedule.ShareOf(arguments, Uniform(Warp())), shared);

  // The first product admits the second only after its wait, so that one can choose at once.
  if (!arguments.starts_early) AwaitEarlierKernels();
  if (Warp() == kWarps - 1) shared.choices[Lane()] = Choose(arguments);
  if (!arguments.starts_early) activations.Fetch();
  __syncthreads();
  mainloop.Start();
  Epilogue epilogue(arguments, shared);
  if (arguments.starts_early) {
    AwaitEarlierKernels();
    activations.Fetch();
  }
  epilogue.FetchResidual();
  // The activations are the last group of copies, or else the first.
  arguments.starts_early ? cute::cp_async_wait<0>() : cute::cp_async_wait<Format::kStages>();
  const float factor = activations.Prepare();
  AdmitNextKernel();
  mainloop.Run();
  epilogue.Write(factor * mainloop.kDivisor);
}

template <DataType kType, DataType kWeightType>
cudaError_t Run(Arguments arguments, const Launch& launch) {
  using Weights = Format<kType, kWeightType>;
  const int tiles = arguments.columns / kStripColumns * (arguments.gated ? arguments.slots : 1);
  const int least_blocks = CeilDiv(tiles, kMaxStrips / arguments.tile_strips);
  const int blocks = std::min(RoundUp(least_blocks, launch.multiprocessors), tiles);
  arguments.block_tiles = tiles / blocks;
  arguments.longer_blocks = tiles % blocks;
  const int bytes = Ring<Weights>::kBytes + Activations<Weights>::SharedBytes(arguments);
  // Blocks start wherever there is room, and two on one SM would take twice as long to widen their
  // weights. Only a second product that widens nothing may run beside the first.
  const bool is_exclusive = arguments.gated || Weights::kIsQuantized;
  const Grid grid = {.blocks = dim3(blocks),
                     .threads = kThreads,
                     .shared_bytes = is_exclusive ? std::max(bytes, kExclusiveBytes) : bytes,
                     .shared_percent = kAllSharedMemoryPercent};
  return LaunchKernel<ExpertGemvKernel<Weights>>(grid, launch, arguments);
}

template <DataType kType>
auto* ForWeightType(DataType type) {
  using enum DataType;
  if (type == kInt4) return Run<kType, kInt4>;
  if (type == kInt8) return Run<kType, kInt8>;
  if (type == kFp8E4M3) return Run<kType, kFp8E4M3>;
  if (type == kFp4E2M1) return Run<kType, kFp4E2M1>;
  return Run<kType, kType>;
}

Arguments ArgumentsOf(const ExpertGemv& gemv) {
  const GroupedProduct& product = gemv.product;
  const TensorRef& b = product.b.values;
  const TensorRef& bias = product.bias;
  const bool gated = product.gate.has_value();
  const auto fragments = [&](int64_t elements) { return BytesOf(b.type, elements) / 16; };
  const auto columns = static_cast<int32_t>(gated ? b.dim(2) / 2 : b.dim(2));
  TopExperts top = gemv.top.value_or(TopExperts());
  if (gated) top.softmax = false;  // Only the sum needs the weights.
  return {.top = top,
          .ids = gemv.ids.data,
          .id_type = gemv.ids.type,
          .id_stride = gemv.ids.strides[1],
          .weights = gemv.weights,
          .faults = gemv.faults,
          .experts = static_cast<int32_t>(b.dim(0)),
          .slots = gemv.slots,
          .a = {.data = product.a.data, .stride = product.a.slot_stride},
          .rows = product.a.slot_stride == 0 ? 1 : gemv.slots,
          .k = static_cast<int32_t>(b.dim(1)),
          .norm = gemv.norm,
          .b = static_cast<const uint4*>(b.data),
          .expert_stride = fragments(b.stride(0)),
          .column_stride = fragments(b.stride(2)),
          .fragments = static_cast<int32_t>(fragments(b.dim(1))),
          .steps = static_cast<int32_t>(CeilDiv(fragments(b.dim(1)), kStepFragments)),
          .scales = FactorTable::Of(product.b.scale, b),
          .zero_points = FactorTable::Of(product.b.zero_point, b),
          .bias = {.data = bias.data, .type = bias.type, .stride = bias.strides[0]},
          .bias_column_stride = bias.strides[1],
          .starts_early = !gated && product.weights_are_constant,
          .gated = gated,
          .gate = product.gate.value_or(SwishGate()),
          .residual = gemv.residual,
          .c = product.c,
          .columns = columns,
          .tile_strips = gated ? 2 : gemv.slots};
}

}  // namespace
}  // namespace grouped::gemv

cudaError_t LaunchExpertGemv(const ExpertGemv& gemv, const Launch& launch) {
  const DataType weight_type = gemv.product.b.values.type;
  auto* const run = gemv.product.type == DataType::kFloat16
                        ? grouped::gemv::ForWeightType<DataType::kFloat16>(weight_type)
                        : grouped::gemv::ForWeightType<DataType::kBFloat16>(weight_type);
  return run(grouped::gemv::ArgumentsOf(gemv), launch);
}

}  // namespace kernelwire::cuda::hopper
