#include "server/plan/lowering/cuda/grouped_matmul.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cuda/matmul/grouped/grouped.h"
#include "kernels/cuda/matmul/grouped/plain.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/common/grouped_operands.h"
#include "server/plan/lowering/common/item_lowering.h"
#include "server/plan/lowering/cuda/hopper/experts.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

constexpr int64_t kCopyBytes = 16;

absl::Status SupportsTypes(const GroupedOperands& matmul, const VariantBuilder& builder) {
  using enum DataType;
  const DataType a = builder.value(matmul.a).type;
  const DataType b = builder.value(matmul.b.values).type;
  if (!IsHalf(a) || matmul.accumulator_type != kFloat32) {
    return Decline("it takes an a of float16 or bfloat16, and computes in float32");
  }
  const bool is_integer = b == kInt8 || b == kInt4;
  if (!is_integer && !IsOcpFp8(b) && b != kFp4E2M1 && (b != a || matmul.b.scale)) {
    return Decline("it takes a b of FP8, FP4, int8 or int4, or of a's type without a scale");
  }
  const DataType scale = matmul.b.scale ? builder.value(*matmul.b.scale).type : kFloat32;
  if (scale != kFloat32 && !IsHalf(scale) && scale != kFp8E8M0) {
    return Decline("it takes scales of float32, float16, bfloat16 or E8M0");
  }
  if (matmul.b.zero_point && (!is_integer || builder.value(*matmul.b.zero_point).type != b)) {
    return Decline("it takes zero points only of b's type, and for int8 or int4");
  }
  return absl::OkStatus();
}

absl::Status SupportsWeightLayout(const ScaledValue& b, const VariantBuilder& builder) {
  Value columns = builder.value(b.values);
  std::swap(columns.dims[1], columns.dims[2]);
  std::swap(columns.strides[1], columns.strides[2]);
  const Dim& k = columns.dim(-1);
  if (!columns.HasAlignedRows(kCopyBytes) || !FillsMultipleOf(kCopyBytes, columns.type, k)) {
    return Decline("it needs b contiguous along K, as the transpose of [count, N, K] is, in ",
                   "columns that start and end on multiples of ", kCopyBytes, " bytes");
  }
  for (const std::optional<ValueId> id : {b.scale, b.zero_point}) {
    if (!id || builder.value(*id).rank() < 2 || builder.value(*id).dim(-2) == 1) continue;
    const std::optional<Dim> block = k.DividedBy(builder.value(*id).dim(-2));
    if (!block || !block->IsMultipleOf(kScaleBlock)) {
      return Decline("it needs quantization blocks in multiples of ", kScaleBlock, " along K");
    }
  }
  return absl::OkStatus();
}

absl::Status LowerToTensorCores(const Operation& operation, VariantBuilder& builder) {
  GroupedOperands matmul(operation, builder);
  ABSL_ASSIGN_OR_RETURN(matmul.a, WithAlignedRows(matmul.a, builder));
  const ValueId scratch = builder.Temporary(
      DataType::kInt32, {kScratchWordsPerPair, Volume(builder.value(matmul.groups).dims)});
  builder.Emit([matmul, scratch](const StepContext& context) {
    return LaunchStatus(LaunchGroupedMatmul(matmul.Bind(context),
                                            static_cast<int32_t*>(context[scratch].data),
                                            context.launch_context().cuda_stream));
  });
  return absl::OkStatus();
}

absl::Status LowerPlain(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([matmul = GroupedOperands(operation, builder)](const StepContext& context) {
    return LaunchStatus(
        LaunchPlainGroupedMatmul(matmul.Bind(context), context.launch_context().cuda_stream));
  });
  return absl::OkStatus();
}

constexpr std::array<Lowering, 4> kLowerings = {{
    {v1::Node::kGroupedMatmul, "expert_block", SupportsExpertBlock, LowerExpertBlock,
     /*takes_fusion=*/true},
    {v1::Node::kGroupedMatmul, "grouped_matmul/hopper", SupportsHopperGrouped, LowerHopperGrouped},
    {v1::Node::kGroupedMatmul, "grouped_matmul", SupportsTensorCores, LowerToTensorCores},
    {v1::Node::kGroupedMatmul, "plain_grouped_matmul", SupportsWholeBytes, LowerPlain},
}};

}  // namespace

absl::Status SupportsTensorCores(const Operation& operation, const VariantBuilder& builder) {
  const GroupedOperands matmul(operation, builder);
  ABSL_RETURN_IF_ERROR(SupportsTypes(matmul, builder));
  ABSL_RETURN_IF_ERROR(SupportsWeightLayout(matmul.b, builder));
  const Value& b = builder.value(matmul.b.values);
  const int64_t pairs = builder.Largest(Volume(builder.value(matmul.groups).dims));
  const int64_t n = builder.Largest(b.dim(2));
  const int64_t blocks = pairs * CeilDiv(n, kLeastTileColumns);
  if (builder.Largest(b.dim(0)) > kMaxGroups ||
      std::max({builder.Largest(b.dim(1)), n, blocks}) > kMaxGroupedSize) {
    return Decline("it takes at most ", kMaxGroups, " matrices, and sizes that fit 30 bits");
  }
  return SupportsWholeBytes(operation, builder);
}

absl::StatusOr<ValueId> WithAlignedRows(ValueId a, VariantBuilder& builder) {
  const Value& rows = builder.value(a);
  if (rows.HasAlignedRows(kCopyBytes)) return a;
  const ValueId copy = builder.Temporary(rows.type, rows.dims);
  builder.Note("a is copied: its rows are not contiguous and aligned to 16 bytes");
  ABSL_RETURN_IF_ERROR(builder.Copy(a, copy));
  return copy;
}

Lowerings GroupedMatmulLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
