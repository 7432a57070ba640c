#include "kernels/cuda/matmul/cublaslt/scaled_fp8.h"

#include <cstddef>
#include <cstdint>

#include "base/portable.h"

namespace kernelwire::cuda {
namespace {

constexpr uintptr_t kTableAlignmentBytes = 16;

Matrix Stretched(const TensorRef& scale, int64_t rows, int64_t columns) {
  return {scale, scale, 0, rows, columns};
}

// The table that cuBLASLt reads. That is the source if it has the layout, and then `copy` is void.
const void* TableOf(ScaleCopy& copy) {
  const Matrix& source = copy.source;
  const auto steps_by = [](const Matrix::Axis& axis, int64_t stride) {
    return axis.size == 1 || (axis.repeat == 1 && axis.stride == stride);
  };
  if (source.type != DataType::kFloat32 || copy.first != 0 || copy.count != copy.leading ||
      !steps_by(source.columns, 1) || !steps_by(source.rows, copy.leading) ||
      reinterpret_cast<uintptr_t>(source.data) % kTableAlignmentBytes != 0) {
    return copy.target;
  }
  copy.target = nullptr;
  return source.data;
}

int64_t BlocksAlongK(const ScaledFp8Product& product) {
  return product.scalings.a == BlasScaling::kLines ? 1 : product.problem.k / kFp8ScaleBlock;
}

ScaleCopy CopyOfBScale(const ScaledFp8Product& product) {
  const int64_t blocks = BlocksAlongK(product);
  const int64_t n = product.problem.n;
  if (product.scalings.b != BlasScaling::kSquares) {
    return {.source = Stretched(product.b_scale, blocks, n),
            .count = n,
            .leading = n,
            .target = product.b_table};
  }
  return {.source = Stretched(product.b_scale, blocks, CeilDiv(n, kFp8ScaleBlock)).Transposed(),
          .count = blocks,
          .leading = RoundUp(blocks, kSquaresMultiple),
          .target = product.b_table};
}

// For `count` rows from `first` on. Only a call without padding works in place, from row 0.
ScaledFp8Call CallFor(const ScaledFp8Product& product, int64_t first, int64_t count,
                      int64_t padding) {
  const BlasProblem& whole = product.problem;
  ScaledFp8Call call = {.problem = whole};
  call.problem.m = count + padding;
  call.before.a_scale = {
      .source = Stretched(product.a_scale, whole.m, BlocksAlongK(product)).Transposed(),
      .first = first,
      .count = count,
      .leading = count + padding,
      .target = product.a_table};
  call.before.b_scale = CopyOfBScale(product);
  call.problem.a.scale = TableOf(call.before.a_scale);
  call.problem.b.scale = TableOf(call.before.b_scale);
  if (padding == 0) return call;

  call.before.rows = {.source = static_cast<std::byte*>(whole.a.data) + first * whole.a.leading,
                      .source_stride = whole.a.leading,
                      .target = product.padded_a,
                      .target_stride = whole.k,
                      .row_bytes = whole.k,
                      .rows = count,
                      .padding = padding};
  call.problem.a.data = product.padded_a;
  call.problem.a.leading = whole.k;
  call.problem.c.data = product.padded_c;
  call.problem.c.leading = whole.n;
  const int64_t c_row_bytes = BytesOf(whole.c.type, whole.n);
  const int64_t c_stride = BytesOf(whole.c.type, whole.c.leading);
  call.after.rows = {.source = product.padded_c,
                     .source_stride = c_row_bytes,
                     .target = static_cast<std::byte*>(whole.c.data) + first * c_stride,
                     .target_stride = c_stride,
                     .row_bytes = c_row_bytes,
                     .rows = count};
  return call;
}

}  // namespace

absl::InlinedVector<ScaledFp8Call, 2> CallsFor(const ScaledFp8Product& product) {
  const int64_t rows = product.problem.m;
  const int64_t remainder = rows % kBlockRowsMultiple;
  if (product.scalings.a == BlasScaling::kLines || remainder == 0) {
    return {CallFor(product, 0, rows, 0)};
  }
  const int64_t padding = kBlockRowsMultiple - remainder;
  if (rows < kMaxPaddedRows) return {CallFor(product, 0, rows, padding)};
  return {CallFor(product, 0, rows - remainder, 0),
          CallFor(product, rows - remainder, remainder, padding)};
}

}  // namespace kernelwire::cuda
