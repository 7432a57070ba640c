// The kernels in which each thread writes one pack of a row, with no help from the others.

#include <cstdint>

#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/matmul/portable/matmul.h"

namespace kernelwire::cuda {
namespace {

// Numbers the packs of a batch of matrices, row by row.
struct PackGrid {
  struct Place {
    int64_t batch;
    int64_t row;
    int64_t column;
  };

  explicit PackGrid(const TensorRef& tensor, bool transposed = false)
      : batch(BatchOf(tensor)),
        rows(tensor.dim(transposed ? -1 : -2)),
        packs_per_row(CeilDiv(tensor.dim(transposed ? -2 : -1), kPackSize)) {}

  int64_t items() const { return batch * rows * packs_per_row; }

  __device__ Place Locate(int64_t item) const {
    const int64_t line = item / packs_per_row;
    return {line / rows, line % rows, item % packs_per_row * kPackSize};
  }

  int64_t batch;
  int64_t rows;
  int64_t packs_per_row;
};

template <typename Number>
struct Plain : PackGrid {
  explicit Plain(const MatmulArgs& args) : PackGrid(args.output.c), args(args) {}

  __device__ void operator()(int64_t item) const {
    const Place at = Locate(item);
    const ScaledMatrix a = ScaledMatrix::Of(args.a, args.output.c, at.batch);
    const ScaledMatrix b = ScaledMatrix::Of(args.b, args.output.c, at.batch);
    Pack<Number> sums = {};
#pragma unroll 1
    for (int64_t i = 0; i < a.values.columns.size; ++i) {
      Wrapping<Number> factor = a.values.Row(at.row).Load<Number>(i);
      if (a.scale.present()) factor *= a.scale.Row(at.row).Load<Number>(i);
      const Pack<Number> weights = b.LoadPack<Number>(i, at.column);
      for (int j = 0; j < kPackSize; ++j) sums[j] += factor * weights[j];
    }
    MatmulWriter(args.output, at.batch).Write(at.row, at.column, sums);
  }

  MatmulArgs args;
};

// Packs run along the target's memory.
template <typename Real>
struct Stage : PackGrid {
  explicit Stage(const StageArgs& args)
      : PackGrid(args.target, args.target.stride(-1) != 1), args(args) {}

  __device__ void operator()(int64_t item) const {
    const Place at = Locate(item);
    const TensorRef& whole = args.target;
    ScaledMatrix source = ScaledMatrix::Of(args.source, whole, at.batch);
    Matrix target(whole, whole, at.batch, whole.dim(-2), whole.dim(-1));
    if (whole.stride(-1) != 1) {
      source = source.Transposed();
      target = target.Transposed();
    }
    Pack<Real> pack = {};
    if (at.row < source.values.rows.size && at.column < source.values.columns.size) {
      pack = source.LoadPack<Real>(at.row, at.column);
    }
    target.Row(at.row).StorePack(at.column, pack);
  }

  StageArgs args;
};

template <typename Real>
struct Finish : PackGrid {
  explicit Finish(const FinishArgs& args) : PackGrid(args.output.c), args(args) {}

  __device__ void operator()(int64_t item) const {
    const Place at = Locate(item);
    const TensorRef& c = args.output.c;
    const auto matrix = [&](const TensorRef& tensor) {
      return Matrix(tensor, c, at.batch, c.dim(-2), c.dim(-1));
    };
    const Strip row = matrix(args.sums).Row(at.row);
    Pack<Real> sums = row.LoadPack<Real>(at.column);
    matrix(args.a_scale).Scale(at.row, at.column, sums);
    matrix(args.b_scale).Scale(at.row, at.column, sums);
    MatmulWriter(args.output, at.batch).Write(at.row, at.column, sums);
  }

  FinishArgs args;
};

}  // namespace

cudaError_t LaunchPlainMatmul(const MatmulArgs& args, cudaStream_t stream) {
  if (args.sum_type == DataType::kInt64) return ForEach(Plain<int64_t>(args), stream);
  if (args.sum_type == DataType::kFloat64) return ForEach(Plain<double>(args), stream);
  return ForEach(Plain<float>(args), stream);
}

cudaError_t LaunchStage(const StageArgs& args, cudaStream_t stream) {
  if (args.target.type == DataType::kFloat64) return ForEach(Stage<double>(args), stream);
  return ForEach(Stage<float>(args), stream);
}

cudaError_t LaunchFinish(const FinishArgs& args, cudaStream_t stream) {
  if (args.sum_type == DataType::kFloat64) return ForEach(Finish<double>(args), stream);
  return ForEach(Finish<float>(args), stream);
}

}  // namespace kernelwire::cuda
