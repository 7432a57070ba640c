#include "kernels/cuda/attention/attention.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/attention/hopper/latent/latent.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/common/attention/merge.h"
#include "server/plan/lowering/common/attention/operands.h"
#include "server/plan/lowering/common/attention/problem.h"
#include "server/plan/lowering/cuda/hopper/attention.h"
#include "server/plan/lowering/cuda/hopper/attention_latent.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

// What neither flash_attn nor mem_efficient takes.
absl::Status CheckFused(const AttentionProblem& problem, int64_t max_head_dim) {
  if (const int64_t widest = std::max(problem.head_dim, problem.v_head_dim);
      widest > max_head_dim) {
    return Decline("head_dim is ", widest, ", and it takes at most ", max_head_dim);
  }
  if (problem.in_float64) return Decline("only math computes in float64");
  if (problem.returns_softmax) return Decline("only math returns the softmax");
  return absl::OkStatus();
}

absl::Status CheckTensorCores(const AttentionProblem& problem, const DeviceInfo& device) {
  if (device.compute_capability < kTensorCoreComputeCapability) {
    return Decline("the GPU is sm_", device.compute_capability, ", and it needs sm_",
                   kTensorCoreComputeCapability, " or later");
  }
  if (problem.HalfType() == DataType::kUnset) {
    return Decline("q, k and v are ", problem.q_type, ", ", problem.k_type, " and ", problem.v_type,
                   ", and it takes either float16 or bfloat16, besides FP8");
  }
  return absl::OkStatus();
}

absl::Status PortableSupports(const Operation& operation, const VariantBuilder& builder) {
  return CheckTensorCores(AttentionProblem::Of(operation, builder), builder.device());
}

// The rule of the flash_attn back end, and then that of one of its kernels.
template <auto kKernelSupports>
absl::Status Flash(const Operation& operation, const VariantBuilder& builder) {
  ABSL_RETURN_IF_ERROR(CheckAllowed(operation, v1::ATTENTION_BACKEND_FLASH_ATTN));
  ABSL_RETURN_IF_ERROR(CheckFused(AttentionProblem::Of(operation, builder), kMaxFlashHeadDim));
  return kKernelSupports(operation, builder);
}

// It is for heads that the other kernels of flash_attn find too wide.
absl::Status LatentSupports(const Operation& operation, const VariantBuilder& builder) {
  const AttentionProblem problem = AttentionProblem::Of(operation, builder);
  if (problem.head_dim <= kMaxFlashHeadDim || problem.kv_heads != 1) return Decline();
  ABSL_RETURN_IF_ERROR(CheckAllowed(operation, v1::ATTENTION_BACKEND_FLASH_ATTN));
  ABSL_RETURN_IF_ERROR(CheckFused(problem, hopper::kLatentHeadDim));
  return HopperLatentSupports(operation, builder);
}

absl::Status MemEfficientSupports(const Operation& operation, const VariantBuilder& builder) {
  ABSL_RETURN_IF_ERROR(CheckAllowed(operation, v1::ATTENTION_BACKEND_MEM_EFFICIENT));
  return CheckFused(AttentionProblem::Of(operation, builder), kMaxWideHeadDim);
}

absl::Status MathSupports(const Operation& operation, const VariantBuilder& /*builder*/) {
  return CheckAllowed(operation, v1::ATTENTION_BACKEND_MATH);
}

// For a portable kernel that multiplies in `type`.
absl::Status LowerOnTensorCores(const Operation& operation, DataType type,
                                cudaError_t (*launch)(const AttentionParams&,
                                                      const PortableLaunch&),
                                VariantBuilder& builder) {
  const AttentionProblem problem = AttentionProblem::Of(operation, builder);
  const DeviceInfo& device = builder.device();
  const int64_t rows = builder.Largest(RowCount(builder.value(operation.node.attention().o())));
  const PortableLaunch fixed{.multiprocessors = device.processors,
                             .shared_memory_bytes = device.shared_memory_bytes,
                             .scratch_floats = SplitScratchFloats(
                                 rows, problem.keys, problem.v_head_dim, device.processors)};
  std::optional<ValueId> scratch;
  if (fixed.scratch_floats > 0) {
    scratch = builder.Temporary(DataType::kFloat32, {fixed.scratch_floats});
  }
  return LowerAttentionStep(
      operation, {.row_alignment_bytes = kTensorCoreRowAlignmentBytes, .q_type = type}, builder,
      [launch, fixed, scratch](const AttentionOperands& operands, const StepContext& context) {
        PortableLaunch where = fixed;
        where.stream = context.launch_context().cuda_stream;
        where.scratch = static_cast<float*>(context[scratch].data);
        return LaunchStatus(launch(operands.Resolve(context), where));
      });
}

absl::Status LowerFlash(const Operation& operation, VariantBuilder& builder) {
  return LowerOnTensorCores(operation, AttentionProblem::Of(operation, builder).HalfType(),
                            LaunchFlashAttention, builder);
}

absl::Status LowerScalar(const Operation& operation, VariantBuilder& builder) {
  const bool in_float64 = AttentionProblem::Of(operation, builder).in_float64;
  builder.Note(absl::StrCat("computes in ", in_float64 ? DataType::kFloat64 : DataType::kFloat32,
                            ", without tensor cores"));
  const auto launch = in_float64 ? LaunchScalarAttention<double> : LaunchScalarAttention<float>;
  return LowerAttention(
      operation, {}, builder,
      [launch](const AttentionParams& params, const LaunchContext& launch_context) {
        return LaunchStatus(launch(params, launch_context.cuda_stream));
      });
}

absl::Status LowerMemEfficient(const Operation& operation, VariantBuilder& builder) {
  const AttentionProblem problem = AttentionProblem::Of(operation, builder);
  if (CheckTensorCores(problem, builder.device()).ok()) {
    return LowerOnTensorCores(operation, problem.HalfType(), LaunchWideAttention, builder);
  }
  if (builder.device().compute_capability >= kTensorCoreComputeCapability &&
      problem.k_type == DataType::kFloat32 && problem.v_type == DataType::kFloat32 &&
      std::max(problem.head_dim, problem.v_head_dim) <= kMaxFlashHeadDim) {
    builder.Note("computes each float32 product from three in TF32");
    return LowerOnTensorCores(operation, DataType::kFloat32, LaunchFloat32Attention, builder);
  }
  return LowerScalar(operation, builder);
}

absl::Status LowerMerge(const Operation& operation, VariantBuilder& builder) {
  return LowerMergeAttention(
      operation, builder, [](const MergeParams& params, const LaunchContext& launch_context) {
        return LaunchStatus(LaunchMergeAttention(params, launch_context.cuda_stream));
      });
}

}  // namespace

Lowerings AttentionLowerings() {
  static constexpr std::array<Lowering, 8> kLowerings = {{
      {v1::Node::kAttention, "flash_attn/hopper/decode", Flash<HopperDecodeSupports>,
       LowerHopperDecode},
      {v1::Node::kAttention, "flash_attn/hopper/fp8", Flash<HopperFp8Supports>, LowerHopperFp8},
      {v1::Node::kAttention, "flash_attn/hopper", Flash<HopperPrefillSupports>, LowerHopperPrefill},
      {v1::Node::kAttention, "flash_attn/hopper/latent", LatentSupports, LowerHopperLatent},
      {v1::Node::kAttention, "flash_attn/portable", Flash<PortableSupports>, LowerFlash},
      {v1::Node::kAttention, "mem_efficient", MemEfficientSupports, LowerMemEfficient},
      {v1::Node::kAttention, "math", MathSupports, LowerScalar},
      {v1::Node::kMergeAttention, "merge_attention", nullptr, LowerMerge},
  }};
  return kLowerings;
}

}  // namespace kernelwire::cuda
