#include "server/plan/lowering/cuda/cublaslt/recipe.h"

#include <utility>

namespace kernelwire::cuda {
namespace {

using enum DataType;

// The 8-bit kernels want both inputs contiguous along k, and every run in multiples of this.
constexpr int64_t kRunBytes = 16;
constexpr int kFirstFp8Capability = 89;
// No int32 sum of this many products of int8 overflows.
constexpr int64_t kMaxInt8K = (1 << 17) - 1;

bool IsNarrow(DataType type) { return BitsOf(type) <= 8; }

Value Transposed(Value value) {
  std::swap(value.dims[value.rank() - 2], value.dims[value.rank() - 1]);
  std::swap(value.strides[value.rank() - 2], value.strides[value.rank() - 1]);
  return value;
}

Value ContiguousValue(DataType type, Dims dims) {
  Dims strides = ContiguousStrides(dims);
  return {.type = type, .dims = std::move(dims), .strides = std::move(strides)};
}

class Chooser {
 public:
  Chooser(const MatmulOperands& matmul, const VariantBuilder& builder)
      : matmul_(matmul),
        builder_(builder),
        a_(builder.value(matmul.a.values)),
        b_(builder.value(matmul.b.values)),
        c_(builder.value(matmul.c)),
        a_input_(Split(matmul.a, -1)),
        b_input_(Split(matmul.b, -2)),
        eight_bit_(MultipliesEightBits()) {}

  // Starts from the operands that must be replaced, and replaces more, b last, until the batch has
  // one stride. Replacements that have c's whole batch always do.
  absl::StatusOr<BlasRecipe> Choose() const {
    if (builder_.Largest(a_.dim(-1)) > INT32_MAX) return Decline("it takes k below 2^31");
    if (const auto erratum = errata().Against(FactorType(a_))) return Decline(*erratum);
    enum : unsigned { kWholeA = 1, kContiguousC = 2, kWholeB = 4, kAll = 7 };
    for (unsigned extra = 0; extra <= kAll; ++extra) {
      BlasRecipe recipe = {.a = a_input_, .b = b_input_};
      if ((extra & kWholeA) != 0 || !IsReadable(a_input_, a_)) {
        recipe.a.staged = Staged(a_, (extra & kWholeA) != 0, a_.dim(-2), Padded(a_.dim(-1)),
                                 !eight_bit_ && a_.stride(-1) != 1);
      }
      if ((extra & kWholeB) != 0 || !IsReadable(b_input_, b_)) {
        recipe.b.staged = Staged(b_, (extra & kWholeB) != 0, Padded(b_.dim(-2)), Padded(b_.dim(-1)),
                                 eight_bit_ || b_.stride(-1) != 1);
      }
      if ((extra & kContiguousC) != 0 || !FinishesItself()) recipe.accumulators = Accumulators();
      const std::optional<ProductLayout> layout =
          ProductLayoutOf(recipe.a.staged.value_or(a_), recipe.b.staged.value_or(b_),
                          recipe.accumulators.value_or(c_), builder_);
      if (!layout) continue;
      recipe.layout = *layout;
      return recipe;
    }
    return Decline("it takes rows of fewer than 2^31 elements");
  }

 private:
  const BlasErrata& errata() const { return builder_.device().blas_errata; }

  // A scale that is constant along k can wait for the accumulators, which keeps the input exact.
  // Narrow weights under wide inputs are widened anyway, and take theirs along for free.
  BlasRecipe::Input Split(ScaledValue source, int k_axis) const {
    if (!source.scale) return {.source = source};
    const Value& scale = builder_.value(*source.scale);
    const bool varies = scale.rank() >= -k_axis && scale.dim(k_axis) != 1;
    const bool is_weights = k_axis == -2 && IsNarrow(b_.type) && !IsNarrow(a_.type);
    if (varies || is_weights) return {.source = source};
    const std::optional<ValueId> late_scale = std::exchange(source.scale, std::nullopt);
    return {.source = source, .late_scale = late_scale};
  }

  static bool IsPlain(const BlasRecipe::Input& input) {
    return !input.source.scale && !input.source.zero_point;
  }

  bool MultipliesEightBits() const {
    if (!IsPlain(a_input_) || !IsPlain(b_input_)) return false;
    if (a_.type == kInt8 && b_.type == kInt8) return builder_.Largest(a_.dim(-1)) <= kMaxInt8K;
    return IsOcpFp8(a_.type) && IsOcpFp8(b_.type) && (a_.type == kFp8E4M3 || b_.type == kFp8E4M3) &&
           matmul_.accumulator_type == kFloat32 &&
           builder_.device().compute_capability >= kFirstFp8Capability &&
           !errata().Against(a_.type);
  }

  // Bfloat16 holds every value of a narrow type, also times a power of two.
  bool FitsBFloat16(const ScaledValue& source) const {
    return IsNarrow(builder_.value(source.values).type) && !source.zero_point &&
           (!source.scale || builder_.value(*source.scale).type == kFp8E8M0);
  }

  // The type in which cuBLASLt gets `input`.
  DataType FactorType(const Value& input) const {
    if (eight_bit_) return input.type;
    if (matmul_.accumulator_type == kFloat64) return kFloat64;
    if (IsHalf(a_.type) && (b_.type == a_.type || IsNarrow(b_.type))) return a_.type;
    if (IsHalf(b_.type) && IsOcpFp8(a_.type) && IsPlain(a_input_)) return b_.type;
    if (FitsBFloat16(a_input_.source) && FitsBFloat16(b_input_.source)) return kBFloat16;
    // Two quantized inputs stand for numbers of c's type, as quantized weights do for a's.
    return IsNarrow(a_.type) && IsNarrow(b_.type) && IsHalf(c_.type) ? c_.type : kFloat32;
  }

  DataType NativeAccumulatorType() const {
    return FactorType(a_) == kInt8 ? kInt32 : matmul_.accumulator_type;
  }

  // A Dim cannot round up, so a size that may be odd grows to the variant's largest.
  Dim Padded(const Dim& size) const {
    if (!eight_bit_ || size.IsMultipleOf(kRunBytes)) return size;
    return RoundUp(builder_.Largest(size), kRunBytes);
  }

  bool IsReadable(const BlasRecipe::Input& input, const Value& value) const {
    if (!IsPlain(input) || value.type != FactorType(value)) return false;
    if (!eight_bit_) return MatrixLayoutOf(value, builder_).has_value();
    const bool is_b = &input == &b_input_;
    const Value along_k = is_b ? Transposed(value) : value;
    return Padded(along_k.dim(-1)) == along_k.dim(-1) && HasAlignedRows(along_k) &&
           (!is_b || Padded(value.dim(-1)) == value.dim(-1));
  }

  bool HasAlignedRows(const Value& value) const {
    const std::optional<MatrixLayout> layout = MatrixLayoutOf(value, builder_);
    return layout && !layout->column_major && value.HasAlignedRows(kRunBytes) &&
           layout->leading.IsMultipleOf(kRunBytes * 8 / BitsOf(value.type));
  }

  Value Staged(const Value& input, bool whole_batch, const Dim& rows, const Dim& columns,
               bool column_major) const {
    Dims dims = whole_batch ? c_.dims : input.dims;
    dims[dims.size() - 2] = column_major ? columns : rows;
    dims.back() = column_major ? rows : columns;
    const Value contiguous = ContiguousValue(FactorType(input), std::move(dims));
    return column_major ? Transposed(contiguous) : contiguous;
  }

  Value Accumulators() const {
    Dims dims = c_.dims;
    dims.back() = Padded(dims.back());
    return ContiguousValue(NativeAccumulatorType(), std::move(dims));
  }

  // Whether cuBLASLt can do all that follows the accumulators, and round just once.
  bool FinishesItself() const {
    const DataType factor = FactorType(a_);
    const bool writes_type = c_.type == NativeAccumulatorType() ||
                             (IsHalf(c_.type) && (c_.type == factor || IsOcpFp8(factor)));
    const std::optional<MatrixLayout> layout = MatrixLayoutOf(c_, builder_);
    if (!writes_type || !layout || matmul_.c_scale) return false;
    if (eight_bit_ && (Padded(c_.dim(-1)) != c_.dim(-1) || !HasAlignedRows(c_))) return false;
    if (!TakesScale(a_input_.late_scale) || !TakesScale(b_input_.late_scale)) return false;
    const bool has_epilogue = matmul_.bias || matmul_.epilogue.activation != Activation::kNone;
    return !has_epilogue || (!layout->column_major && TakesEpilogue());
  }

  bool TakesScale(std::optional<ValueId> id) const {
    if (!id) return true;
    const Value& scale = builder_.value(*id);
    return IsOcpFp8(FactorType(a_)) && scale.type == kFloat32 && Volume(scale.dims) == 1 &&
           scale.alignment_bytes >= kRunBytes;
  }

  bool TakesEpilogue() const {
    if (c_.type != kFloat32 && !IsHalf(c_.type)) return false;
    if (c_.type == kFloat32 && FactorType(a_) != kFloat32) return false;
    if (matmul_.bias) {
      const Value& bias = builder_.value(*matmul_.bias);
      if (bias.type != c_.type || bias.dim(-1) != c_.dim(-1) || !bias.HasAlignedRows(kRunBytes)) {
        return false;
      }
    }
    // Its GELU approximates tanh to about the precision of float16.
    const Activation activation = matmul_.epilogue.activation;
    return activation == Activation::kNone || activation == Activation::kRelu ||
           (activation == Activation::kGeluTanh && IsHalf(c_.type));
  }

  const MatmulOperands& matmul_;
  const VariantBuilder& builder_;
  const Value& a_;
  const Value& b_;
  const Value& c_;
  const BlasRecipe::Input a_input_;
  const BlasRecipe::Input b_input_;
  const bool eight_bit_;
};

}  // namespace

absl::StatusOr<BlasRecipe> ChooseBlasRecipe(const MatmulOperands& matmul,
                                            const VariantBuilder& builder) {
  return Chooser(matmul, builder).Choose();
}

}  // namespace kernelwire::cuda
