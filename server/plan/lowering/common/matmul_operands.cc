#include "server/plan/lowering/common/matmul_operands.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "graph/ir/data_type.h"

namespace kernelwire {
namespace {

bool IsWideInteger(DataType type) { return type == DataType::kInt32 || type == DataType::kInt64; }

DataType SumTypeOf(const MatmulOperands& matmul, DataType compute, const VariantBuilder& builder) {
  const auto type_of = [&](ValueId id) { return builder.value(id).type; };
  std::vector<DataType> terms = {type_of(matmul.a.values), type_of(matmul.b.values)};
  if (matmul.b.zero_point) terms.push_back(type_of(*matmul.b.zero_point));
  const bool wide_factors = IsWideInteger(terms[0]) || IsWideInteger(terms[1]);
  if (matmul.bias) terms.push_back(type_of(*matmul.bias));

  // Products of narrower integers accumulate exactly in float64, for which BLAS has a GEMM.
  const Activation activation = matmul.epilogue.activation;
  const bool is_smooth = activation == Activation::kGelu || activation == Activation::kGeluTanh ||
                         activation == Activation::kSwish;
  const bool stays_whole = std::ranges::none_of(terms, IsFloat) && !matmul.a.scale &&
                           !matmul.b.scale && !matmul.c_scale && !is_smooth;
  const bool wants_integers = IsInteger(compute) || IsInteger(type_of(matmul.c));
  if (wide_factors && stays_whole && wants_integers) return DataType::kInt64;

  terms.insert(terms.end(), {compute, type_of(matmul.c)});
  return std::ranges::any_of(terms, ExceedsFloat32) || IsInteger(compute) ? DataType::kFloat64
                                                                          : DataType::kFloat32;
}

}  // namespace

MatmulOperands::MatmulOperands(const Operation& operation, const VariantBuilder& builder)
    : bias(operation.bias), epilogue(operation.epilogue), residual(operation.fusion.residual) {
  const v1::Matmul& matmul = operation.node.matmul();
  a = {.values = static_cast<ValueId>(matmul.a()),
       .scale = Optional(matmul.has_a_scale(), matmul.a_scale())};
  b = {.values = static_cast<ValueId>(matmul.b()),
       .zero_point = Optional(matmul.has_b_zero_point(), matmul.b_zero_point()),
       .scale = Optional(matmul.has_b_scale(), matmul.b_scale())};
  c = static_cast<ValueId>(matmul.c());
  c_scale = Optional(matmul.has_c_scale(), matmul.c_scale());
  accumulator_type = SumTypeOf(*this, FromProto(operation.node.compute_data_type()), builder);
}

MatmulArgs MatmulOperands::Bind(const StepContext& context) const {
  return {.a = a.Bind(context),
          .b = b.Bind(context),
          .output = {.c = context[c],
                     .c_scale = context[c_scale],
                     .bias = context[bias],
                     .epilogue = epilogue,
                     .residual = context[residual].data},
          .accumulator_type = accumulator_type};
}

absl::Status SupportsMatmul(const Operation& operation, const VariantBuilder& builder) {
  const v1::Matmul& matmul = operation.node.matmul();
  if (const DataType type = builder.value(matmul.c()).type; IsSubByte(type)) {
    return Decline("c is ", type,
                   ", but needs whole bytes: write float32 and quantize it in another node");
  }
  return absl::OkStatus();
}

bool FitsMatmulOutput(const Operation& operation, const VariantBuilder& builder) {
  MatmulFusion rest = operation.fusion;
  const std::optional<ValueId> id = std::exchange(rest.residual, std::nullopt);
  const Value& c = builder.value(operation.node.matmul().c());
  const Value& a = builder.value(operation.node.matmul().a());
  // Fusing may have reshaped c's rows, and these kernels would then broadcast a.
  const auto rows_of = [](const Value& value) {
    return std::span(value.dims).first(value.rank() - 1);
  };
  if (!rest.empty() || c.type != a.type || !std::ranges::equal(rows_of(a), rows_of(c)))
    return false;
  if (!id) return operation.epilogue.activation == Activation::kGelu;
  const Value& residual = builder.value(*id);
  const auto lies_alike = [&](int axis) {
    return c.dim(axis) == 1 || residual.stride(axis) == c.stride(axis);
  };
  return residual.type == c.type && std::ranges::all_of(std::views::iota(0, c.rank()), lies_alike);
}

absl::Status SupportsBlas(const Operation& operation, const VariantBuilder& builder) {
  if (MatmulOperands(operation, builder).accumulator_type == DataType::kInt64) {
    return Decline("it has no exact product of int32 or int64");
  }
  return SupportsMatmul(operation, builder);
}

}  // namespace kernelwire
