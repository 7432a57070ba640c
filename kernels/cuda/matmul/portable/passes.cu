// The kernels in which each thread writes one fragment of a row, with no help from the others.

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/common/indexing/extent.h"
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

// Finishes the accumulators of one matrix.
template <typename Real>
class Finisher {
 public:
  KW_HOST_DEVICE Finisher(const FinishArgs& args, int64_t batch)
      : splits_(args.splits),
        split_stride_(args.split_stride),
        accumulators_(Of(args.accumulators, args.output.c, batch)),
        a_scale_(Of(args.a_scale, args.output.c, batch)),
        b_scale_(Of(args.b_scale, args.output.c, batch)),
        writer_(args.output, batch) {}

  __device__ void operator()(int64_t row, int64_t column) const {
    const StridedSpan first = accumulators_.Row(row);
    Fragment<Real> sums = {};
    if (splits_ == 1) {
      sums = first.LoadFragment<Real>(column);
    } else {
#pragma unroll 4
      for (int split = 0; split < splits_; ++split) {
        const auto* quads = static_cast<const float4*>(first.data) +
                            ((split * split_stride_ + first.offset + column) >> 2);
        const auto part = std::bit_cast<Fragment<float>>(std::array{quads[0], quads[1]});
        ForEachIndex([&](int i) { sums[i] += part[i]; });
      }
    }
    a_scale_.Scale(row, column, sums);
    b_scale_.Scale(row, column, sums);
    writer_.Write(row, column, sums);
  }

 private:
  KW_HOST_DEVICE static Matrix Of(const TensorRef& tensor, const TensorRef& c, int64_t batch) {
    return {tensor, c, batch, c.dim(-2), c.dim(-1)};
  }

  int splits_;
  int64_t split_stride_;
  Matrix accumulators_;
  Matrix a_scale_;
  Matrix b_scale_;
  MatmulWriter writer_;
};

template <typename Real>
struct FinishBatch : FragmentGrid {
  explicit FinishBatch(const FinishArgs& args) : FragmentGrid(args.output.c), args(args) {}

  __device__ void operator()(int64_t item) const {
    const Place at = Locate(item);
    Finisher<Real>(args, at.batch)(at.row, at.column);
  }

  FinishArgs args;
};

// The usual case, in which the host has done all the divisions.
struct FinishMatrix {
  explicit FinishMatrix(const FinishArgs& args)
      : rows(args.output.c.dim(-2)),
        fragments_per_row(CeilDiv(args.output.c.dim(-1), kFragmentSize)),
        finisher(args, 0) {}

  int64_t items() const { return rows * fragments_per_row.size(); }

  __device__ void operator()(int64_t item) const {
    const int64_t column = fragments_per_row.Take(item) * kFragmentSize;
    finisher(item, column);
  }

  int64_t rows;
  Extent fragments_per_row;
  Finisher<float> finisher;
};

// Makes one matrix of a tensor that stretches over c, if its rows are c's or all alike.
bool FoldRows(TensorRef& tensor, int64_t rows_of_c) {
  if (tensor.rank == 0 || tensor.volume() == tensor.dim(-1)) return true;
  int64_t rows = 1;
  int64_t stride = 0;
  for (int axis = tensor.rank - 2; axis >= 0; --axis) {
    if (rows == 1) stride = tensor.strides[axis];
    if (tensor.dims[axis] > 1 && tensor.strides[axis] != rows * stride) return false;
    rows *= tensor.dims[axis];
  }
  tensor = {tensor.data, tensor.type, 2, {rows, tensor.dim(-1)}, {stride, tensor.stride(-1)}};
  return rows == rows_of_c;
}

std::optional<FinishArgs> AsOneMatrix(FinishArgs args) {
  TensorRef& c = args.output.c;
  if (BatchOf(c) == 1) return args;
  const int64_t rows = BatchOf(c) * c.dim(-2);
  for (TensorRef* tensor :
       {&args.accumulators, &args.a_scale, &args.b_scale, &args.output.c_scale, &c}) {
    if (!FoldRows(*tensor, rows)) return std::nullopt;
  }
  return args;
}

}  // namespace

cudaError_t LaunchPlainMatmul(const MatmulArgs& args, cudaStream_t stream) {
  if (args.accumulator_type == DataType::kInt64) return ForEach(Plain<int64_t>(args), stream);
  if (args.accumulator_type == DataType::kFloat64) return ForEach(Plain<double>(args), stream);
  return ForEach(Plain<float>(args), stream);
}

cudaError_t LaunchStage(const StageArgs& args, cudaStream_t stream) {
  if (const std::optional<cudaError_t> launched = TryDequantize(args, stream)) return *launched;
  if (args.target.type == DataType::kFloat64) return ForEach(Stage<double>(args), stream);
  return ForEach(Stage<float>(args), stream);
}

cudaError_t LaunchFinish(const FinishArgs& args, cudaStream_t stream) {
  if (args.accumulator_type == DataType::kFloat64)
    return ForEach(FinishBatch<double>(args), stream);
  if (const std::optional<FinishArgs> one = AsOneMatrix(args))
    return ForEach(FinishMatrix(*one), stream);
  return ForEach(FinishBatch<float>(args), stream);
}

}  // namespace kernelwire::cuda
