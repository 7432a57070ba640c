#include "server/plan/lowering/cuda/cublaslt/layout.h"

#include <array>
#include <vector>

namespace kernelwire::cuda {
namespace {

// One loop of the product, and how far each of its steps moves in a, b and c.
struct Loop {
  Dim size;
  std::array<Dim, 3> strides;

  // Whether `outer` carries on where this loop ends.
  bool IsContinuedBy(const Loop& outer) const {
    return outer.strides == std::array{size * strides[0], size * strides[1], size * strides[2]};
  }
};

bool IsSingle(const Dim& size, const VariantBuilder& builder) { return builder.Largest(size) <= 1; }

// Whether runs of `length` elements, `stride` apart, never overlap.
bool Separates(const Dim& stride, const Dim& length, const VariantBuilder& builder) {
  return builder.Largest(length - stride) <= 0 || (stride != 0 && stride.DividedBy(length));
}

// Whether `stride` can be the leading dimension of `value`, whose runs have `length` elements. Some
// kernels count its bytes in 32 bits, so runs that lie further apart are better copied together.
bool IsLeading(const Dim& stride, const Dim& length, const Value& value,
               const VariantBuilder& builder) {
  const int64_t largest = builder.Largest(stride);
  return largest <= INT32_MAX && (stride == length || BytesOf(value.type, largest) <= INT32_MAX) &&
         Separates(stride, length, builder);
}

// The batch's loops, innermost first. An axis of which an input has only a divisor makes two.
std::optional<std::vector<Loop>> BatchLoops(const std::array<const Value*, 3>& operands) {
  const Value& c = *operands.back();
  std::vector<Loop> loops;
  for (int axis = -3; -axis <= c.rank(); --axis) {
    Loop outer = {.size = c.dim(axis)};
    for (const Value* operand : operands) {
      const bool stretched = -axis <= operand->rank() && operand->dim(axis) != c.dim(axis);
      if (stretched && operand->dim(axis) != 1) outer.size = operand->dim(axis);
    }
    const std::optional<Dim> repeats = c.dim(axis).DividedBy(outer.size);
    if (!repeats) return std::nullopt;
    Loop inner = {.size = *repeats};
    for (size_t i = 0; i < operands.size(); ++i) {
      const Value& operand = *operands[i];
      if (-axis > operand.rank() || operand.dim(axis) == 1) continue;
      if (operand.dim(axis) == c.dim(axis)) inner.strides[i] = operand.stride(axis);
      outer.strides[i] = operand.stride(axis) * (operand.dim(axis) == c.dim(axis) ? *repeats : 1);
    }
    loops.insert(loops.end(), {inner, outer});
  }
  return loops;
}

}  // namespace

std::optional<MatrixLayout> MatrixLayoutOf(const Value& value, const VariantBuilder& builder) {
  for (const int along : {-1, -2}) {
    const int across = -3 - along;
    if (value.stride(along) != 1 && !IsSingle(value.dim(along), builder)) continue;
    const bool column_major = along == -2;
    if (IsLeading(value.stride(across), value.dim(along), value, builder)) {
      return MatrixLayout{.column_major = column_major, .leading = value.stride(across)};
    }
    if (IsSingle(value.dim(across), builder) &&
        IsLeading(value.dim(along), value.dim(along), value, builder)) {
      return MatrixLayout{.column_major = column_major, .leading = value.dim(along)};
    }
  }
  return std::nullopt;
}

std::optional<ProductLayout> ProductLayoutOf(const Value& a, const Value& b, const Value& c,
                                             const VariantBuilder& builder) {
  const std::optional<MatrixLayout> a_layout = MatrixLayoutOf(a, builder);
  const std::optional<MatrixLayout> b_layout = MatrixLayoutOf(b, builder);
  const std::optional<MatrixLayout> c_layout = MatrixLayoutOf(c, builder);
  const std::optional<std::vector<Loop>> loops = BatchLoops({&a, &b, &c});
  if (!a_layout || !b_layout || !c_layout || !loops) return std::nullopt;

  // Rows are one more loop along which b stands still, so such loops of the batch may extend it.
  const bool may_fold = !a_layout->column_major && !c_layout->column_major;
  Loop rows = {.size = c.dim(-2), .strides = {a_layout->leading, 0, c_layout->leading}};
  Loop batch = {.size = 1};
  for (const Loop& loop : *loops) {
    if (IsSingle(loop.size, builder)) continue;
    if (may_fold && IsSingle(rows.size, builder) && loop.strides[1] == 0 &&
        IsLeading(loop.strides[0], a.dim(-1), a, builder) &&
        IsLeading(loop.strides[2], c.dim(-1), c, builder)) {
      rows = loop;
    } else if (may_fold && rows.IsContinuedBy(loop)) {
      rows.size = rows.size * loop.size;
    } else if (batch.size == 1) {
      batch = loop;
    } else if (batch.IsContinuedBy(loop)) {
      batch.size = batch.size * loop.size;
    } else {
      return std::nullopt;
    }
  }
  return ProductLayout{.batch = batch.size,
                       .rows = rows.size,
                       .a = {a_layout->column_major, rows.strides[0], batch.strides[0]},
                       .b = {b_layout->column_major, b_layout->leading, batch.strides[1]},
                       .c = {c_layout->column_major, rows.strides[2], batch.strides[2]}};
}

}  // namespace kernelwire::cuda
