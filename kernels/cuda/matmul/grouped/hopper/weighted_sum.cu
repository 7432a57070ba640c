#include <cstdint>

#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/grouped/hopper/experts.h"
#include "kernels/cuda/matmul/grouped/hopper/interleave.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper {
namespace {

using grouped::kUnitElements;

constexpr int kThreads = 128;
constexpr int kSlotsInFlight = 8;

template <DataType kType>
CUTE_DEVICE void AddScaled(uint4 unit, float weight, Fragment<float>& sums) {
  const uint32_t words[] = {unit.x, unit.y, unit.z, unit.w};
  ForEachIndex<4>([&](int i) {
    float low, high;
    DecodePair<kType>(words[i], low, high);
    sums[2 * i] += low * weight;
    sums[2 * i + 1] += high * weight;
  });
}

// A thread takes eight columns of one token.
template <DataType kType>
__global__ void __launch_bounds__(kThreads) WeightedSumKernel(const WeightedSum sum) {
  AdmitNextKernel();
  const int64_t token = blockIdx.x;
  const int column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * kUnitElements;
  const auto unit_of = [&](const Rows& rows, int64_t row) -> uint4& {
    return *reinterpret_cast<uint4*>(static_cast<uint16_t*>(rows.data) + row * rows.stride +
                                     column);
  };
  AwaitEarlierKernels();
  if (column >= sum.columns) return;

  const uint4 residual = sum.residual.data != nullptr ? unit_of(sum.residual, token) : uint4{};
  Fragment<float> sums = {};
#pragma unroll 1
  for (int first = 0; first < sum.slots; first += kSlotsInFlight) {
    uint4 units[kSlotsInFlight];
    uint32_t weights[kSlotsInFlight];
    ForEachIndex<kSlotsInFlight>([&](int i) {
      const int slot = min(first + i, sum.slots - 1);
      units[i] = unit_of(sum.x, token * sum.slots + slot);
      weights[i] = FetchCode(sum.weights, token * sum.weights.stride + slot);
    });
    ForEachIndex<kSlotsInFlight>([&](int i) {
      if (first + i < sum.slots) AddScaled<kType>(units[i], Decode(sum.weights, weights[i]), sums);
    });
  }
  AddScaled<kType>(residual, 1, sums);
  const auto word = [&](int i) { return EncodePair<kType>(sums[i], sums[i + 1]); };
  unit_of(sum.y, token) = {word(0), word(2), word(4), word(6)};
}

}  // namespace

cudaError_t LaunchWeightedSum(const WeightedSum& sum, const Launch& launch) {
  const Grid grid = {.blocks = dim3(sum.tokens, CeilDiv(sum.columns, kThreads * kUnitElements)),
                     .threads = kThreads,
                     .shared_percent = kAllSharedMemoryPercent};
  return sum.y.type == DataType::kFloat16
             ? LaunchKernel<WeightedSumKernel<DataType::kFloat16>>(grid, launch, sum)
             : LaunchKernel<WeightedSumKernel<DataType::kBFloat16>>(grid, launch, sum);
}

}  // namespace kernelwire::cuda::hopper
