#include "kernels/cuda/matmul/portable/matmul.h"

#include <array>

#include "server/plan/lowering/common/matmul_operands.h"
#include "server/plan/lowering/cuda/cublaslt/matmul.h"
#include "server/plan/lowering/cuda/cublaslt/scaled_fp8.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"
#include "server/plan/lowering/cuda/packed_matmul.h"

namespace kernelwire::cuda {
namespace {

absl::Status LowerPlain(const Operation& operation, VariantBuilder& builder) {
  builder.Emit([matmul = MatmulOperands(operation, builder)](const StepContext& context) {
    return LaunchStatus(
        LaunchPlainMatmul(matmul.Bind(context), context.launch_context().cuda_stream));
  });
  return absl::OkStatus();
}

constexpr std::array<Lowering, 5> kLowerings = {{
    {v1::Node::kMatmul, "scaled_fp8_matmul", SupportsScaledFp8, LowerScaledFp8},
    {.op = v1::Node::kMatmul,
     .kernel = "packed_matmul",
     .supports = PackedMatmulPays,
     .lower = LowerPackedMatmul,
     .also_fuses = PackedMatmulFuses},
    {.op = v1::Node::kMatmul,
     .kernel = "cublaslt",
     .supports = SupportsBlasLt,
     .lower = LowerToBlas,
     .also_fuses = BlasLtFuses},
    {.op = v1::Node::kMatmul,
     .kernel = "packed_matmul",
     .supports = SupportsPackedMatmul,
     .lower = LowerPackedMatmul,
     .also_fuses = PackedMatmulFuses},
    {v1::Node::kMatmul, "plain_matmul", SupportsMatmul, LowerPlain},
}};

}  // namespace

Lowerings MatmulLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
