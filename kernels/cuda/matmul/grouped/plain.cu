#include <cstdint>

#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/matmul/grouped/plain.h"

namespace kernelwire::cuda {
namespace {

template <typename Real>
struct PlainGrouped {
  KW_HOST_DEVICE int64_t fragments_per_row() const { return CeilDiv(args.n(), kFragmentSize); }
  int64_t items() const { return args.pairs() * fragments_per_row(); }

  __device__ void operator()(int64_t item) const {
    const int64_t pair = item / fragments_per_row();
    const int64_t column = item % fragments_per_row() * kFragmentSize;
    const int64_t group = args.GroupOf(pair);
    const StridedSpan a = args.Input(pair);
    const ScaledMatrix b = args.Weights(group);
    Fragment<Real> accumulators = {};
#pragma unroll 1
    for (int64_t i = 0; i < a.length; ++i) {
      const Real factor = a.Load<Real>(i);
      const Fragment<Real> weights = b.LoadFragment<Real>(i, column);
      ForEachIndex([&](int j) { accumulators[j] += factor * weights[j]; });
    }
    args.Write(pair, group, column, accumulators);
  }

  GroupedMatmulArgs args;
};

}  // namespace

cudaError_t LaunchPlainGroupedMatmul(const GroupedMatmulArgs& args, cudaStream_t stream) {
  if (args.accumulator_type == DataType::kFloat64) {
    return ForEach(PlainGrouped<double>{args}, stream);
  }
  return ForEach(PlainGrouped<float>{args}, stream);
}

}  // namespace kernelwire::cuda
