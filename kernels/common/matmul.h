#pragma once

// What a matmul computes, element by element, for every kernel on both devices.

#include <cstdint>
#include <type_traits>

#include "base/element.h"
#include "base/epilogue.h"
#include "kernels/common/fragment.h"
#include "kernels/common/scalar_math.h"
#include "kernels/common/tensor_ref.h"

namespace kernelwire {

// A quantized tensor: (values - zero_point) * scale. The scale and the zero point are optional, and
// each of their elements covers a block of the values.
struct ScaledTensor {
  TensorRef values;
  TensorRef zero_point;
  TensorRef scale;
};

// The epilogue and the destination of a matmul's accumulators.
struct MatmulOutput {
  TensorRef c;  // Of whole bytes.
  TensorRef c_scale;
  TensorRef bias;
  Epilogue epilogue;
  void* residual = nullptr;  // Added after the activation. It has c's type and strides.
};

struct MatmulArgs {
  int64_t m() const { return output.c.dim(-2); }
  int64_t n() const { return output.c.dim(-1); }
  int64_t k() const { return a.values.dim(-1); }

  ScaledTensor a;
  ScaledTensor b;
  MatmulOutput output;
  DataType accumulator_type = DataType::kFloat32;  // Float32, float64 or int64.
};

// How many matrices a tensor holds.
KW_HOST_DEVICE int64_t BatchOf(const TensorRef& tensor) {
  int64_t batch = 1;
  for (int axis = 0; axis < tensor.rank - 2; ++axis) batch *= tensor.dims[axis];
  return batch;
}

// If every matrix of a's batch multiplies the same b, folds the batch into M, so that b is read
// once.
inline MatmulArgs WithBatchFoldedIntoRows(const MatmulArgs& args) {
  const auto fold = [](TensorRef& tensor) {
    int64_t rows = 1;
    int64_t stride = tensor.stride(-2);
    for (int axis = tensor.rank - 2; axis >= 0; --axis) {
      if (tensor.dims[axis] == 1) continue;
      if (rows == 1) stride = tensor.strides[axis];
      if (tensor.strides[axis] != rows * stride) return false;
      rows *= tensor.dims[axis];
    }
    tensor = {tensor.data, tensor.type, 2, {rows, tensor.dim(-1)}, {stride, tensor.stride(-1)}};
    return true;
  };
  MatmulArgs folded = args;
  const bool foldable = BatchOf(args.b.values) == 1 && args.a.scale.volume() == 1 &&
                        args.output.c_scale.volume() == 1 && fold(folded.a.values) &&
                        fold(folded.output.c);
  return foldable ? folded : args;
}

// One matrix of a batched tensor, broadcast to the size at which it is used.
struct Matrix {
  struct Axis {
    int64_t size = 1;
    int64_t stride = 0;
    int64_t repeat = 1;  // How many adjacent elements share one element.
  };

  Matrix() = default;

  // The matrix that goes with matrix number `batch` of `whole`.
  KW_HOST_DEVICE Matrix(const TensorRef& tensor, const TensorRef& whole, int64_t batch,
                        int64_t row_count, int64_t column_count)
      : data(tensor.data),
        type(tensor.type),
        offset(tensor.rank > 2 ? BatchOffset(tensor, whole, batch) : 0),
        rows(Stretch(tensor, -2, row_count)),
        columns(Stretch(tensor, -1, column_count)) {}

  KW_HOST_DEVICE bool present() const { return type != DataType::kUnset; }

  KW_HOST_DEVICE StridedSpan Row(int64_t row) const {
    const int64_t start = offset + (rows.repeat == 1 ? row : row / rows.repeat) * rows.stride;
    return {data, type, start, columns.stride, columns.repeat, columns.size};
  }

  KW_HOST_DEVICE Matrix Transposed() const {
    Matrix transposed = *this;
    transposed.rows = columns;
    transposed.columns = rows;
    return transposed;
  }

  // Multiplies `fragment` by the elements from (row, column) on, if there is a matrix.
  template <typename Number>
  KW_HOST_DEVICE void Scale(int64_t row, int64_t column, Fragment<Number>& fragment) const {
    if (!present()) return;
    const Fragment<Number> factors = Row(row).LoadFragment<Number>(column);
    for (int i = 0; i < kFragmentSize; ++i) fragment[i] *= factors[i];
  }

  void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t offset = 0;
  Axis rows;
  Axis columns;

 private:
  KW_HOST_DEVICE static Axis Stretch(const TensorRef& tensor, int axis, int64_t size) {
    if (tensor.rank < -axis) return {.size = size};
    const int64_t own = tensor.dim(axis);
    if (own == size) return {.size = size, .stride = tensor.stride(axis)};
    if (own == 1) return {.size = size};
    return {.size = size, .stride = tensor.stride(axis), .repeat = size / own};
  }

  KW_HOST_DEVICE_OUTLINED static int64_t BatchOffset(const TensorRef& tensor,
                                                     const TensorRef& whole, int64_t batch) {
    int64_t offset = 0;
    for (int axis = -3; batch != 0 && -axis <= tensor.rank; --axis) {
      const int64_t size = whole.dim(axis);
      offset += batch % size / (size / tensor.dim(axis)) * tensor.stride(axis);
      batch /= size;
    }
    return offset;
  }
};

// One matrix of a ScaledTensor.
struct ScaledMatrix {
  KW_HOST_DEVICE static ScaledMatrix Of(const ScaledTensor& tensor, const TensorRef& whole,
                                        int64_t batch) {
    const int64_t rows = tensor.values.dim(-2);
    const int64_t columns = tensor.values.dim(-1);
    return {.values = {tensor.values, whole, batch, rows, columns},
            .zero_point = {tensor.zero_point, whole, batch, rows, columns},
            .scale = {tensor.scale, whole, batch, rows, columns}};
  }

  KW_HOST_DEVICE ScaledMatrix Transposed() const {
    return {values.Transposed(), zero_point.Transposed(), scale.Transposed()};
  }

  // Turns the values from (row, column) on into the numbers that they stand for.
  template <typename Number>
  KW_HOST_DEVICE void Dequantize(int64_t row, int64_t column, Fragment<Number>& fragment) const {
    if (zero_point.present()) {
      const Fragment<Number> zero = zero_point.Row(row).LoadFragment<Number>(column);
      for (int i = 0; i < kFragmentSize; ++i) fragment[i] -= static_cast<Wrapping<Number>>(zero[i]);
    }
    scale.Scale(row, column, fragment);
  }

  template <typename Number>
  KW_HOST_DEVICE Fragment<Number> LoadFragment(int64_t row, int64_t column) const {
    Fragment<Number> fragment = values.Row(row).LoadFragment<Number>(column);
    Dequantize(row, column, fragment);
    return fragment;
  }

  Matrix values;
  Matrix zero_point;
  Matrix scale;
};

template <typename Numbers>
KW_HOST_DEVICE void Activate(const Epilogue& epilogue, Numbers& numbers) {
  using Number = std::remove_reference_t<decltype(numbers[0])>;
  if (epilogue.activation == Activation::kRelu) {
    for (Number& x : numbers) x = Max<Number>(x, 0);
  } else if (epilogue.activation == Activation::kClamp) {
    const auto lower = ConvertNumber<Number>(epilogue.lower);
    const auto upper = ConvertNumber<Number>(epilogue.upper);
    for (Number& x : numbers) x = Min(Max(x, lower), upper);
  } else if constexpr (std::is_floating_point_v<Number>) {
    if (epilogue.activation == Activation::kGelu) {
      for (Number& x : numbers) x = Gelu(x);
    } else if (epilogue.activation == Activation::kGeluTanh) {
      for (Number& x : numbers) x = GeluTanh(x);
    } else if (epilogue.activation == Activation::kSwish) {
      for (Number& x : numbers) x = Swish(x);
    }
  }
}

// Adds what `residual`, if there is one, has in the place of a fragment of c's `row`.
template <typename Real>
KW_HOST_DEVICE void AddResidual(const StridedSpan& row, void* residual, int64_t column,
                                Fragment<Real>& fragment) {
  if (residual == nullptr) return;
  const StridedSpan alike = {residual, row.type, row.offset, row.stride, row.repeat, row.length};
  const Fragment<Real> addends = alike.LoadFragment<Real>(column);
  ForEachIndex([&](int i) { fragment[i] += addends[i]; });
}

// Takes the accumulators of one matrix of c through the epilogue, rounds them once and stores them.
class MatmulWriter {
 public:
  KW_HOST_DEVICE MatmulWriter(const MatmulOutput& output, int64_t batch)
      : c_(output.c, output.c, batch, output.c.dim(-2), output.c.dim(-1)),
        c_scale_(output.c_scale, output.c, batch, c_.rows.size, c_.columns.size),
        bias_(output.bias, output.c, 0, c_.rows.size, c_.columns.size),
        epilogue_(output.epilogue),
        residual_(output.residual) {}

  // With integer accumulators there is no c_scale, residual, GELU or Swish.
  template <typename Number>
  KW_HOST_DEVICE void Write(int64_t row, int64_t column, Fragment<Number> accumulators) const {
    if (bias_.present()) {
      const Fragment<Number> bias = bias_.Row(0).LoadFragment<Number>(column);
      for (int i = 0; i < kFragmentSize; ++i)
        accumulators[i] += static_cast<Wrapping<Number>>(bias[i]);
    }
    Activate(epilogue_, accumulators);
    if constexpr (std::is_floating_point_v<Number>) {
      AddResidual(c_.Row(row), residual_, column, accumulators);
      if (c_scale_.present()) return Quantize(c_.Row(row), c_scale_.Row(row), column, accumulators);
    }
    c_.Row(row).StoreFragment(column, accumulators);
  }

 private:
  template <typename Real>
  KW_HOST_DEVICE_OUTLINED static void Quantize(StridedSpan c, StridedSpan scale, int64_t begin,
                                               Fragment<Real> accumulators) {
    for (int i = 0; i < c.CountFrom(begin); ++i) {
      const uint64_t code = EncodeSaturated(c.type, accumulators[i] / scale.Load<Real>(begin + i));
      StoreCode(c.data, c.type, c.offset + (begin + i) * c.stride, code);
    }
  }

  Matrix c_;
  Matrix c_scale_;
  Matrix bias_;
  Epilogue epilogue_;
  void* residual_;
};

}  // namespace kernelwire
