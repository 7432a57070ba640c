// The kernels in which each thread writes one fragment of a row, with no help from the others.

#include <cstdint>
#include <optional>

#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/matmul/portable/matmul.h"

namespace kernelwire::cuda {
namespace {

// Numbers the fragments of a batch of matrices, row by row.
struct FragmentGrid {
  struct Place {
    int64_t batch;
    int64_t row;
    int64_t column;
  };

  explicit FragmentGrid(const TensorRef& tensor, bool transposed = false)
      : batch(BatchOf(tensor)),
        rows(tensor.dim(transposed ? -1 : -2)),
        fragments_per_row(CeilDiv(tensor.dim(transposed ? -2 : -1), kFragmentSize)) {}

  int64_t items() const { return batch * rows * fragments_per_row; }

  __device__ Place Locate(int64_t item) const {
    const int64_t line = item / fragments_per_row;
    return {line / rows, line % rows, item % fragments_per_row * kFragmentSize};
  }

  int64_t batch;
  int64_t rows;
  int64_t fragments_per_row;
};

template <typename Number>
struct Plain : FragmentGrid {
  explicit Plain(const MatmulArgs& args) : FragmentGrid(args.output.c), args(args) {}

  __device__ void operator()(int64_t item) const {
    const Place at = Locate(item);
    const ScaledMatrix a = ScaledMatrix::Of(args.a, args.output.c, at.batch);
    const ScaledMatrix b = ScaledMatrix::Of(args.b, args.output.c, at.batch);
    Fragment<Number> accumulators = {};
#pragma unroll 1
    for (int64_t i = 0; i < a.values.columns.size; ++i) {
      Wrapping<Number> factor = a.values.Row(at.row).Load<Number>(i);
      if (a.scale.present()) factor *= a.scale.Row(at.row).Load<Number>(i);
      const Fragment<Number> weights = b.LoadFragment<Number>(i, at.column);
      for (int j = 0; j < kFragmentSize; ++j) accumulators[j] += factor * weights[j];
    }
    MatmulWriter(args.output, at.batch).Write(at.row, at.column, accumulators);
  }

  MatmulArgs args;
};

// Fragments run along the target's memory.
template <typename Real>
struct Stage : FragmentGrid {
  explicit Stage(const StageArgs& args)
      : FragmentGrid(args.target, args.target.stride(-1) != 1), args(args) {}

  __device__ void operator()(int64_t item) const {
    const Place at = Locate(item);
    const TensorRef& whole = args.target;
    ScaledMatrix source = ScaledMatrix::Of(args.source, whole, at.batch);
    Matrix target(whole, whole, at.batch, whole.dim(-2), whole.dim(-1));
    if (whole.stride(-1) != 1) {
      source = source.Transposed();
      target = target.Transposed();
    }
    Fragment<Real> fragment = {};
    if (at.row < source.values.rows.size && at.column < source.values.columns.size) {
      fragment = source.LoadFragment<Real>(at.row, at.column);
    }
    target.Row(at.row).StoreFragment(at.column, fragment);
  }

  StageArgs args;
};

template <typename Real>
struct Finish : FragmentGrid {
  explicit Finish(const FinishArgs& args) : FragmentGrid(args.output.c), args(args) {}

  __device__ void operator()(int64_t item) const {
    const Place at = Locate(item);
    const TensorRef& c = args.output.c;
    const auto matrix = [&](const TensorRef& tensor) {
      return Matrix(tensor, c, at.batch, c.dim(-2), c.dim(-1));
    };
    StridedSpan row = matrix(args.accumulators).Row(at.row);
    Fragment<Real> accumulators = {};
#pragma unroll 1
    for (int split = 0; split < args.splits; ++split, row.offset += args.split_stride) {
      const Fragment<Real> part = row.LoadFragment<Real>(at.column);
      ForEachIndex([&](int i) { accumulators[i] += part[i]; });
    }
    matrix(args.a_scale).Scale(at.row, at.column, accumulators);
    matrix(args.b_scale).Scale(at.row, at.column, accumulators);
    MatmulWriter(args.output, at.batch).Write(at.row, at.column, accumulators);
  }

  FinishArgs args;
};

}  // namespace

cudaError_t LaunchPlainMatmul(const MatmulArgs& args, cudaStream_t stream) {
  if (args.accumulator_type == DataType::kInt64) return ForEach(Plain<int64_t>(args), stream);
  if (args.accumulator_type == DataType::kFloat64) return ForEach(Plain<double>(args), stream);
  return ForEach(Plain<float>(args), stream);
}

cudaError_t LaunchStage(const StageArgs& args, LaunchSite site) {
  if (const std::optional<cudaError_t> launched = TryDequantize(args, site)) return *launched;
  if (args.target.type == DataType::kFloat64) return ForEach(Stage<double>(args), site);
  return ForEach(Stage<float>(args), site);
}

cudaError_t LaunchFinish(const FinishArgs& args, LaunchSite site) {
  if (const std::optional<cudaError_t> launched = TryFinishRows(args, site)) return *launched;
  if (args.accumulator_type == DataType::kFloat64) return ForEach(Finish<double>(args), site);
  return ForEach(Finish<float>(args), site);
}

}  // namespace kernelwire::cuda
