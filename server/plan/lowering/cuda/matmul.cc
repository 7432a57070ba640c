#include "kernels/cuda/matmul/portable/matmul.h"

#include <array>
#include <optional>

#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/cuda/cublaslt/layout.h"
#include "server/plan/lowering/cuda/cublaslt/matmul.h"
#include "server/plan/lowering/cuda/cublaslt/scaled_fp8.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

// With more rows, tensor cores repay dequantizing b for them. A batch of matrices dequantizes
// slowly.
constexpr int64_t kMaxQuantizedRows = 4;
constexpr int64_t kMaxBatchedQuantizedRows = 16;

absl::Status SupportsQuantized(const Operation& operation, const VariantBuilder& builder) {
  const MatmulOperands matmul(operation, builder);
  const Value& a = builder.value(matmul.a.values);
  const Value& b = builder.value(matmul.b.values);
  if (BitsOf(b.type) > 8) return Decline("");
  if (BitsOf(a.type) <= 8 || matmul.a.scale || matmul.accumulator_type != DataType::kFloat32) {
    return Decline("it takes 16- or 32-bit floats times weights of at most 8 bits");
  }
  const Dims& c_dims = builder.value(matmul.c).dims;
  const bool shares_b = Volume(b.dims) == b.dim(-2) * b.dim(-1);
  const Dim rows = shares_b ? Volume(std::span(c_dims).first(c_dims.size() - 1)) : a.dim(-2);
  const int64_t most_rows = shares_b ? kMaxQuantizedRows : kMaxBatchedQuantizedRows;
  if (builder.Largest(rows) > most_rows) return Decline("it takes at most ", most_rows, " rows");
  const auto has_whole_blocks = [&](std::optional<ValueId> id) {
    if (!id || builder.value(*id).rank() < 2) return true;
    const std::optional<Dim> block = b.dim(-2).DividedBy(builder.value(*id).dim(-2));
    return block && block->IsMultipleOf(kFragmentSize);
  };
  if (!IsInWholeFragments(b) || !has_whole_blocks(matmul.b.scale) ||
      !has_whole_blocks(matmul.b.zero_point)) {
    return Decline("it needs b's sizes, strides, blocks and alignment in multiples of 8");
  }
  return SupportsMatmul(operation, builder);
}

template <auto kLaunch>
absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([matmul = MatmulOperands(operation, builder)](const StepContext& context) {
    return LaunchStatus(kLaunch(matmul.Bind(context), context.launch_context().cuda_stream));
  });
  return absl::OkStatus();
}

constexpr std::array<Lowering, 4> kLowerings = {{
    {v1::Node::kMatmul, "packed_matmul", SupportsQuantized, Lower<LaunchQuantizedMatmul>},
    {v1::Node::kMatmul, "scaled_fp8_matmul", SupportsScaledFp8, LowerScaledFp8},
    {v1::Node::kMatmul, "cublaslt", SupportsBlasLt, LowerToBlas},
    {v1::Node::kMatmul, "plain_matmul", SupportsMatmul, Lower<LaunchPlainMatmul>},
}};

}  // namespace

Lowerings MatmulLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
