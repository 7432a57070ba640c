#include "server/plan/lowering/cuda/hopper/experts.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "kernels/cuda/matmul/grouped/grouped.h"
#include "kernels/cuda/matmul/grouped/hopper/experts.h"
#include "server/plan/ir/expert_block.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/common/grouped_operands.h"
#include "server/plan/lowering/cuda/grouped_matmul.h"
#include "server/plan/lowering/cuda/hopper/launch.h"
#include "server/plan/lowering/cuda/launch_status.h"

namespace kernelwire::cuda {
namespace {

constexpr int64_t kUnitBytes = hopper::kRowAlignmentBytes;

// Whether all the elements of a value lie fewer than 2^`bits` past its first.
bool SpansUnder(int bits, std::optional<ValueId> id, const VariantBuilder& builder) {
  if (!id) return true;
  const Value& value = builder.value(*id);
  double span = 0;
  for (int axis = 0; axis < value.rank(); ++axis) {
    span += static_cast<double>(builder.Largest(value.dim(axis)) - 1) *
            static_cast<double>(builder.Largest(value.stride(axis)));
  }
  return span < static_cast<double>(int64_t{1} << bits);
}

// Evenly spaced rows of `type` that start and end on multiples of 16 bytes.
bool HasWholeUnits(const Value& value, DataType type) {
  return value.type == type && RowStride(value) && value.HasAlignedRows(kUnitBytes) &&
         FillsMultipleOf(kUnitBytes, type, value.dim(-1));
}

// All but what concerns c.
absl::Status SupportsProduct(const v1::Node& node, const VariantBuilder& builder) {
  if (builder.device().compute_capability != hopper::kComputeCapability ||
      !SupportsTensorCores({.node = node}, builder).ok()) {
    return Decline("");  // The portable kernel says why.
  }
  const GroupedOperands matmul({.node = node}, builder);
  const Value& a = builder.value(matmul.a);
  const Value& b = builder.value(matmul.b.values);
  if (b.type == DataType::kFp8E5M2) return Decline("it takes FP8 only as E4M3");
  const Value* scale = matmul.b.scale ? &builder.value(*matmul.b.scale) : nullptr;
  if (b.type == DataType::kInt4 && (scale == nullptr || !IsHalf(scale->type))) {
    return Decline("it takes int4 only with 16-bit scales");
  }
  if (b.type == DataType::kFp4E2M1 &&
      (scale == nullptr || scale->type != DataType::kFp8E8M0 || scale->rank() < 2 ||
       scale->dim(-2) * kScaleBlock != b.dim(1))) {
    return Decline("it takes FP4 only with E8M0 scales for blocks of ", kScaleBlock);
  }
  if (matmul.bias && !HoldsAccumulators(builder.value(*matmul.bias).type)) {
    return Decline("it takes a bias of float32, float16 or bfloat16");
  }
  const int64_t k = b.dim(1).constant().value_or(0);
  if (!b.dim(0).constant() || builder.Largest(b.dim(0)) > hopper::kMaxExperts || k == 0 ||
      k > hopper::kMaxExpertK) {
    return Decline("it takes a fixed count of up to ", hopper::kMaxExperts,
                   " matrices, and a fixed K of up to ", hopper::kMaxExpertK);
  }
  if (b.stride(2) == 0 && b.dim(2) != 1) return Decline("it takes no b that repeats one column");
  if (builder.Largest(Volume(a.dims)) >= int64_t{1} << 35 || !SpansUnder(35, matmul.a, builder) ||
      !SpansUnder(38, matmul.b.values, builder) || !SpansUnder(30, matmul.b.scale, builder) ||
      !SpansUnder(30, matmul.b.zero_point, builder)) {
    return Decline("an operand spans more memory than its offsets reach");
  }
  return absl::OkStatus();
}

absl::Status SupportsResult(ValueId id, DataType type, const VariantBuilder& builder) {
  if (HasWholeUnits(builder.value(id), type)) return absl::OkStatus();
  return Decline("it writes a's type, in evenly spaced rows that start and end on multiples of ",
                 kUnitBytes, " bytes");
}

// One number for each slot of each token, as [tokens, slots] or [tokens, slots, 1].
bool IsTableOfSlots(const Value& value, const Dim& tokens) {
  return HoldsAccumulators(value.type) && value.dim(0) == tokens &&
         (value.dim(1) == 1 || value.stride(1) == 1);
}

hopper::Rows RowsOf(const TensorRef& tensor, int axis = 0) {
  return {.data = tensor.data, .type = tensor.type, .stride = tensor.strides[axis]};
}

hopper::PairRows PairRowsOf(const TensorRef& a) {
  return {
      .data = a.data, .token_stride = a.stride(0), .slot_stride = a.dim(1) == 1 ? 0 : a.stride(1)};
}

hopper::RowNorm NormOf(const std::optional<MatmulFusion::Norm>& norm, const StepContext& context) {
  if (!norm) return {};
  return {.present = true,
          .epsilon = static_cast<float>(norm->epsilon),
          .scale = context[norm->scale].data};
}

// A hopper::GroupedProduct at planning time.
class Product {
 public:
  Product(const GroupedOperands& matmul, std::optional<SwishGate> gate, int number,
          const VariantBuilder& builder)
      : matmul_(matmul),
        gate_(gate),
        number_(number),
        c_stride_(RowStride(builder.value(matmul.c)).value_or(0)) {
    const auto is_constant = [&](std::optional<ValueId> id) {
      return !id || builder.IsReadOnly(*id);
    };
    weights_are_constant_ = is_constant(matmul.b.values) && is_constant(matmul.b.scale) &&
                            is_constant(matmul.b.zero_point) && is_constant(matmul.bias);
  }

  hopper::GroupedProduct In(const StepContext& context) const {
    const TensorRef c = context[matmul_.c];
    return {.type = c.type,
            .a = PairRowsOf(context[matmul_.a]),
            .b = matmul_.b.Bind(context),
            .bias = context[matmul_.bias],
            .gate = gate_,
            .c = {.data = c.data, .type = c.type, .stride = context.Evaluate(c_stride_)},
            .number = number_,
            .weights_are_constant = weights_are_constant_};
  }

 private:
  GroupedOperands matmul_;
  std::optional<SwishGate> gate_;
  int number_;
  Dim c_stride_;
  bool weights_are_constant_;
};

// Emits the launches that work on one sort of the pairs.
class ExpertSteps {
 public:
  // `matmul` is the first product.
  ExpertSteps(const GroupedOperands& matmul, VariantBuilder& builder)
      : builder_(builder),
        where_(builder.device()),
        pairs_{.dims = builder.value(matmul.groups).dims,
               .experts = builder.Largest(builder.value(matmul.b.values).dim(0)),
               .weight_type = builder.value(matmul.b.values).type} {
    pairs_.scratch = builder.Temporary(
        DataType::kInt32, {Volume(pairs_.dims) * hopper::SortedPairs::kScratchWordsPerPair +
                           hopper::SortedPairs::kMaxProducts});
  }

  // Sorts by the ids of `matmul`, or else by those of the block's top-k, whose weights then go to
  // `weights`. Gives `matmul` the a that its product needs.
  absl::Status Route(GroupedOperands& matmul, const ExpertBlock& block = {},
                     std::optional<ValueId> weights = std::nullopt,
                     const std::optional<MatmulFusion::Norm>& norm = std::nullopt) {
    ABSL_ASSIGN_OR_RETURN(const ValueId a, WithAlignedRows(matmul.a, builder_));
    std::optional<ValueId> copy;
    if (norm || !IsHalf(pairs_.weight_type)) {
      copy = builder_.Temporary(builder_.value(a).type, builder_.value(a).dims);
    }
    matmul.a = copy.value_or(a);
    const bool chooses = block.top_k != nullptr;
    const auto source = chooses ? static_cast<ValueId>(block.top_k->x()) : matmul.groups;
    builder_.Emit(
        [=, softmax = block.softmax, pairs = pairs_, where = where_](const StepContext& context) {
          const TensorRef rows = context[a];
          hopper::Route route = {.faults = context.faults(),
                                 .copy = {.from = PairRowsOf(rows),
                                          .type = rows.type,
                                          .slots = static_cast<int32_t>(rows.dim(1)),
                                          .k = static_cast<int32_t>(rows.dim(2)),
                                          .weight_bits = BitsOf(pairs.weight_type),
                                          .norm = NormOf(norm, context),
                                          .to = context[copy].data}};
          if (chooses) {
            route.top = {.logits = RowsOf(context[source]),
                         .softmax = softmax,
                         .weights = static_cast<float*>(context[weights].data)};
          } else {
            route.ids = context[source];
          }
          return LaunchStatus(hopper::LaunchRoute(route, pairs.In(context), where.In(context)));
        });
    return absl::OkStatus();
  }

  void Multiply(const GroupedOperands& matmul, std::optional<SwishGate> gate = std::nullopt) {
    builder_.Emit([planned = Product(matmul, gate, products_++, builder_), pairs = pairs_,
                   where = where_](const StepContext& context) {
      const hopper::GroupedProduct product = planned.In(context);
      const auto launch = product.type == DataType::kFloat16
                              ? hopper::LaunchGroupedProduct<DataType::kFloat16>
                              : hopper::LaunchGroupedProduct<DataType::kBFloat16>;
      return LaunchStatus(launch(product, pairs.In(context), where.In(context)));
    });
  }

  // `x` is contiguous.
  void Sum(ValueId x, ValueId weights, std::optional<ValueId> residual, ValueId y) {
    builder_.Emit([=, where = where_](const StepContext& context) {
      const TensorRef terms = context[x];
      const hopper::WeightedSum sum = {
          .tokens = static_cast<int32_t>(terms.dim(0)),
          .slots = static_cast<int32_t>(terms.dim(1)),
          .columns = static_cast<int32_t>(terms.dim(2)),
          .x = {.data = terms.data, .type = terms.type, .stride = terms.dim(2)},
          .weights = RowsOf(context[weights]),
          .residual = RowsOf(context[residual]),
          .y = RowsOf(context[y])};
      return LaunchStatus(hopper::LaunchWeightedSum(sum, where.In(context)));
    });
  }

 private:
  // A hopper::SortedPairs at planning time.
  struct Pairs {
    hopper::SortedPairs In(const StepContext& context) const {
      return {context.Evaluate(dims[0]), context.Evaluate(dims[1]), experts, weight_type,
              context[scratch].data};
    }

    Dims dims;
    int64_t experts = 0;
    DataType weight_type = DataType::kUnset;
    ValueId scratch = 0;
  };

  VariantBuilder& builder_;
  HopperLaunch where_;
  Pairs pairs_;
  int products_ = 0;
};

bool IsForGemv(const ExpertBlock& block, const VariantBuilder& builder) {
  const Dims& pairs = builder.value(block.first->grouped_matmul().groups()).dims;
  const auto fits = [&](const v1::Node* node) {
    const Value& a = builder.value(node->grouped_matmul().a());
    const int64_t k = builder.Largest(a.dim(2));
    const ScaledValue b = GroupedOperands({.node = *node}, builder).b;
    const auto has_regular_blocks = [&](std::optional<ValueId> table) {
      if (!table || builder.value(*table).rank() < 2) return true;
      const int64_t block = k / builder.Largest(builder.value(*table).dim(-2));
      return block == k || block <= 64 || BytesOf(builder.value(b.values).type, block) % 64 == 0;
    };
    return hopper::ExpertGemv::Holds(builder.Largest(a.dim(1)), k) && has_regular_blocks(b.scale) &&
           has_regular_blocks(b.zero_point);
  };
  return block.weights && builder.Largest(pairs[0]) == 1 &&
         builder.Largest(pairs[1]) <= hopper::ExpertGemv::kMaxSlots && fits(block.first) &&
         fits(block.second);
}

// Emits one of the two products of a block for which IsForGemv holds.
void EmitGemv(const ExpertBlock& block, const GroupedOperands& matmul, bool is_first,
              const std::optional<MatmulFusion::Norm>& norm, VariantBuilder& builder) {
  const bool chooses = block.top_k != nullptr;
  const auto source = chooses ? static_cast<ValueId>(block.top_k->x()) : matmul.groups;
  const Product product(matmul, is_first ? std::optional(block.form) : std::nullopt,
                        is_first ? 0 : 1, builder);
  builder.Emit([=, slots = builder.Largest(builder.value(matmul.groups).dim(1)),
                softmax = block.softmax, weights = block.weights,
                residual = is_first ? std::nullopt : block.residual,
                where = HopperLaunch(builder.device())](const StepContext& context) {
    hopper::ExpertGemv gemv = {.product = product.In(context),
                               .slots = static_cast<int32_t>(slots),
                               .norm = NormOf(norm, context),
                               .faults = context.faults(),
                               .residual = RowsOf(context[residual])};
    if (chooses) {
      gemv.top = {.logits = RowsOf(context[source]), .softmax = softmax};
    } else {
      gemv.ids = context[source];
      gemv.weights = RowsOf(context[weights]);
    }
    return LaunchStatus(hopper::LaunchExpertGemv(gemv, where.In(context)));
  });
}

std::optional<ExpertBlock> BlockOf(const Operation& operation, const VariantBuilder& builder) {
  return ExpertBlock::Of(operation, [&](int64_t id) -> const Value& { return builder.value(id); });
}

absl::Status SupportsSum(const ExpertBlock& block, const VariantBuilder& builder) {
  const Value& terms = builder.value(block.second->grouped_matmul().c());
  const Value& weights = builder.value(*block.weights);
  if (weights.dims != Dims{terms.dim(0), terms.dim(1), 1} ||
      !IsTableOfSlots(weights, terms.dim(0))) {
    return Decline("it takes a float weight for each slot of each token, in contiguous rows");
  }
  if (!terms.dim(1).constant() || terms.dim(1) == 0 || builder.Largest(terms.dim(2)) > 1 << 24) {
    return Decline("it sums a fixed number of slots, in rows of up to 2^24");
  }
  if (block.residual) {
    const Value& residual = builder.value(*block.residual);
    if (residual.dims != builder.value(block.y).dims || !HasWholeUnits(residual, terms.type)) {
      return Decline("the residual must be typed, shaped and aligned like the result");
    }
  }
  return absl::OkStatus();
}

absl::Status SupportsNorm(const Operation& operation, const VariantBuilder& builder) {
  const Value& a = builder.value(operation.node.grouped_matmul().a());
  const std::optional<ValueId> scale = operation.fusion.norm->scale;
  const bool has_plain_scale = scale && builder.value(*scale).dims == Dims{a.dim(-1)} &&
                               HasWholeUnits(builder.value(*scale), a.type);
  return has_plain_scale && a.dim(1) == 1 ? absl::OkStatus() : Decline("");
}

absl::Status SupportsTopK(const v1::TopK& top_k, const Dim& experts,
                          const VariantBuilder& builder) {
  using hopper::TopExperts;
  const Value& logits = builder.value(top_k.x());
  if (!IsTableOfSlots(logits, logits.dim(0)) ||
      !HoldsAccumulators(builder.value(top_k.values()).type) || logits.dim(1) != experts ||
      builder.Largest(experts) > TopExperts::kMaxExperts || top_k.k() > TopExperts::kMaxSlots) {
    return Decline("it takes up to ", TopExperts::kMaxSlots, " of up to ", TopExperts::kMaxExperts,
                   " experts, by a contiguous float logit for each");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SupportsHopperGrouped(const Operation& operation, const VariantBuilder& builder) {
  ABSL_RETURN_IF_ERROR(SupportsProduct(operation.node, builder));
  const GroupedOperands matmul(operation, builder);
  return SupportsResult(matmul.c, builder.value(matmul.a).type, builder);
}

absl::Status LowerHopperGrouped(const Operation& operation, VariantBuilder& builder) {
  GroupedOperands matmul(operation, builder);
  ExpertSteps steps(matmul, builder);
  ABSL_RETURN_IF_ERROR(steps.Route(matmul));
  steps.Multiply(matmul);
  return absl::OkStatus();
}

absl::Status SupportsExpertBlock(const Operation& operation, const VariantBuilder& builder) {
  const std::optional<ExpertBlock> block = BlockOf(operation, builder);
  if (!block) return Decline("");
  ABSL_RETURN_IF_ERROR(SupportsProduct(*block->first, builder));
  ABSL_RETURN_IF_ERROR(SupportsProduct(*block->second, builder));
  const v1::GroupedMatmul& first = block->first->grouped_matmul();
  const v1::GroupedMatmul& second = block->second->grouped_matmul();
  const DataType type = builder.value(first.a()).type;
  const Value& b = builder.value(first.b());
  const Value& other = builder.value(second.b());
  if (builder.value(second.a()).type != type || other.type != b.type || other.dim(0) != b.dim(0)) {
    return Decline("both products must have the same types, and as many matrices");
  }
  ABSL_RETURN_IF_ERROR(SupportsResult(static_cast<ValueId>(second.c()), type, builder));
  ABSL_RETURN_IF_ERROR(SupportsResult(block->y, type, builder));
  if (operation.fusion.norm) ABSL_RETURN_IF_ERROR(SupportsNorm(operation, builder));
  if (block->weights) ABSL_RETURN_IF_ERROR(SupportsSum(*block, builder));
  return block->top_k != nullptr ? SupportsTopK(*block->top_k, b.dim(0), builder)
                                 : absl::OkStatus();
}

absl::Status LowerExpertBlock(const Operation& operation, VariantBuilder& builder) {
  const ExpertBlock block = BlockOf(operation, builder).value_or(ExpertBlock());
  GroupedOperands first({.node = *block.first}, builder);
  GroupedOperands second({.node = *block.second}, builder);
  const auto temporary_like = [&](ValueId id) {
    return builder.Temporary(builder.value(id).type, builder.value(id).dims);
  };
  first.c = second.a = temporary_like(second.a);
  if (IsForGemv(block, builder)) {
    ABSL_ASSIGN_OR_RETURN(first.a, WithAlignedRows(first.a, builder));
    second.c = block.y;
    EmitGemv(block, first, /*is_first=*/true, operation.fusion.norm, builder);
    EmitGemv(block, second, /*is_first=*/false, std::nullopt, builder);
    return absl::OkStatus();
  }

  if (block.weights) second.c = temporary_like(second.c);
  const std::optional<ValueId> weights =
      block.top_k != nullptr
          ? builder.Temporary(DataType::kFloat32, builder.value(first.groups).dims)
          : block.weights;

  ExpertSteps steps(first, builder);
  ABSL_RETURN_IF_ERROR(steps.Route(first, block, weights, operation.fusion.norm));
  steps.Multiply(first, block.form);
  steps.Multiply(second);
  if (weights) steps.Sum(second.c, *weights, block.residual, block.y);
  return absl::OkStatus();
}

}  // namespace kernelwire::cuda
