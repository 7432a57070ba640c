// The usual second pass of a matmul, in which the host has done all the divisions. A thread takes
// the same fragment of a few rows, and so loads their scales and bias once.

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/common/indexing/extent.h"
#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/matmul/portable/matmul.h"

namespace kernelwire::cuda {
namespace {

template <int kRows>
struct FinishRows {
  explicit FinishRows(const FinishArgs& args)
      : fragments_per_row(CeilDiv(args.output.c.dim(-1), kFragmentSize)),
        quads(static_cast<const float4*>(args.accumulators.data)),
        row_quads(args.accumulators.stride(-2) / 4),
        split_quads(args.split_stride / 4),
        splits(args.splits),
        are_integers(args.accumulators.type == DataType::kInt32),
        epilogue(args.output.epilogue),
        residual(args.output.residual),
        c(Over(args, args.output.c)),
        bias(Over(args, args.output.bias).Row(0)),
        row_scales(Over(args, args.a_scale).Transposed().Row(0)),
        column_scales(Over(args, args.b_scale).Row(0)) {}

  static Matrix Over(const FinishArgs& args, const TensorRef& tensor) {
    const TensorRef& c = args.output.c;
    return {tensor, c, 0, c.dim(-2), c.dim(-1)};
  }

  int64_t items() const { return CeilDiv(c.rows.size, kRows) * fragments_per_row.size(); }

  __device__ bool writes_float32() const { return c.type == DataType::kFloat32; }

  __device__ void operator()(int64_t item) const {
    const int64_t column = fragments_per_row.Take(item) * kFragmentSize;
    // Past the last row it repeats that one.
    const auto row_of = [&](int r) { return min(item * kRows + r, c.rows.size - 1); };
    const auto load = [&](int r, int split) {
      const float4* first = quads + split * split_quads + row_of(r) * row_quads + (column >> 2);
      return std::bit_cast<Fragment<float>>(std::array{first[0], first[1]});
    };
    const auto load_if_present = [&](const StridedSpan& span, float x) {
      if (span.type != DataType::kUnset) return span.LoadFragment<float>(column);
      return Fragment<float>{x, x, x, x, x, x, x, x};
    };

    Fragment<float> sums[kRows];
    ForEachIndex<kRows>([&](int r) { sums[r] = load(r, 0); });
    const Fragment<float> addends = load_if_present(bias, -0.0F);
    const Fragment<float> factors = load_if_present(column_scales, 1);
#pragma unroll(8 / kRows)
    for (int split = 1; split < splits; ++split) {
      ForEachIndex<kRows>([&](int r) {
        const Fragment<float> part = load(r, split);
        ForEachIndex([&](int i) { sums[r][i] += part[i]; });
      });
    }

    float row_factors[kRows];
    ForEachIndex<kRows>([&](int r) {
      row_factors[r] =
          row_scales.type == DataType::kUnset ? 1
          : row_scales.type == DataType::kFloat32 && row_scales.repeat == 1
              ? static_cast<const float*>(row_scales.data)[row_of(r) * row_scales.stride]
              : row_scales.Load<float>(row_of(r));
    });
    ForEachIndex<kRows>([&](int r) {
      if (are_integers) {
        for (float& sum : sums[r]) sum = static_cast<float>(__float_as_int(sum));
      }
      ForEachIndex(
          [&](int i) { sums[r][i] = sums[r][i] * row_factors[r] * factors[i] + addends[i]; });
      Activate(epilogue, sums[r]);
      const StridedSpan row = {c.data,           c.type, row_of(r) * c.rows.stride,
                               c.columns.stride, 1,      c.columns.size};
      AddResidual(row, residual, column, sums[r]);
      row.StoreFragment(column, sums[r]);
    });
  }

  Extent fragments_per_row;
  const float4* quads;
  int64_t row_quads;
  int64_t split_quads;
  int splits;
  bool are_integers;
  Epilogue epilogue;
  void* residual;
  Matrix c;
  StridedSpan bias;
  StridedSpan row_scales;
  StridedSpan column_scales;
};

// Makes one matrix of a tensor that stretches over c, if its rows are c's and evenly spaced.
bool FoldRows(TensorRef& tensor, int64_t rows_of_c) {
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

bool IsOneRow(const TensorRef& tensor) {
  return tensor.rank == 0 || tensor.volume() == tensor.dim(-1);
}

}  // namespace

std::optional<cudaError_t> TryFinishRows(const FinishArgs& unfolded, LaunchSite site) {
  FinishArgs args = unfolded;
  TensorRef& sums = args.accumulators;
  TensorRef& c = args.output.c;
  const int64_t rows = BatchOf(c) * c.dim(-2);
  const bool has_row_scales =
      args.a_scale.volume() == 1 || (args.a_scale.dim(-1) == 1 && FoldRows(args.a_scale, rows));
  if (args.accumulator_type != DataType::kFloat32 || BitsOf(sums.type) != 32 ||
      args.output.c_scale.present() || !has_row_scales || !IsOneRow(args.b_scale) ||
      !FoldRows(c, rows) || !FoldRows(sums, rows) || sums.stride(-1) != 1 ||
      sums.stride(-2) % kFragmentSize != 0) {
    return std::nullopt;
  }
  // Few elements are better spread over many threads.
  constexpr int64_t kManyElements = 1 << 20;
  return c.volume() < kManyElements ? ForEach(FinishRows<1>(args), site)
                                    : ForEach(FinishRows<4>(args), site);
}

}  // namespace kernelwire::cuda
