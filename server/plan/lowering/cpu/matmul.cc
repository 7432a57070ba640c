#include "kernels/cpu/matmul/matmul.h"

#include <array>

#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {
namespace {

absl::Status SupportsIntegers(const Operation& operation, const VariantBuilder& builder) {
  if (MatmulOperands(operation, builder).accumulator_type != DataType::kInt64) {
    return Decline("it only multiplies int32 and int64");
  }
  return SupportsMatmul(operation, builder);
}

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([matmul = MatmulOperands(operation, builder)](const StepContext& context) {
    Matmul(matmul.Bind(context), *context.launch_context().workers);
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

constexpr std::array<Lowering, 2> kLowerings = {{
    {v1::Node::kMatmul, "openblas", SupportsBlas, Lower},
    {v1::Node::kMatmul, "plain_matmul", SupportsIntegers, Lower},
}};

}  // namespace

Lowerings MatmulLowerings() { return kLowerings; }

}  // namespace kernelwire::cpu
