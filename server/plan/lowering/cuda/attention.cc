#include "kernels/cuda/attention/attention.h"

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/plan/lowering/common/attention/merge.h"
#include "server/plan/lowering/common/attention/operands.h"
#include "server/plan/lowering/common/attention/problem.h"
#include "server/plan/lowering/cuda/hopper/attention.h"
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

absl::Status MemEfficientSupports(const Operation& operation, const VariantBuilder& builder) {
  ABSL_RETURN_IF_ERROR(CheckAllowed(operation, v1::ATTENTION_BACKEND_MEM_EFFICIENT));
  return CheckFused(AttentionProblem::Of(operation, builder), kMaxWideHeadDim);
}

absl::Status MathSupports(const Operation& operation, const VariantBuilder& /*builder*/) {
  return CheckAllowed(operation, v1::ATTENTION_BACKEND_MATH);
}

AttentionOperands::Needs TensorCoreNeeds(const AttentionProblem& problem) {
  return {.row_alignment_bytes = kTensorCoreRowAlignmentBytes, .q_type = problem.HalfType()};
}

absl::Status LowerFlash(const Operation& operation, VariantBuilder& builder) {
  const int multiprocessors = builder.device().processors;
  return LowerAttention(
      operation, TensorCoreNeeds(AttentionProblem::Of(operation, builder)), builder,
      [multiprocessors](const AttentionParams& params, const LaunchContext& launch_context) {
        return LaunchStatus(
            LaunchFlashAttention(params, multiprocessors, launch_context.cuda_stream));
      });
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
  if (!CheckTensorCores(problem, builder.device()).ok()) return LowerScalar(operation, builder);
  const int64_t shared_bytes = builder.device().shared_memory_bytes;
  return LowerAttention(
      operation, TensorCoreNeeds(problem), builder,
      [shared_bytes](const AttentionParams& params, const LaunchContext& launch_context) {
        return LaunchStatus(LaunchWideAttention(params, shared_bytes, launch_context.cuda_stream));
      });
}

absl::Status LowerMerge(const Operation& operation, VariantBuilder& builder) {
  return LowerMergeAttention(
      operation, builder, [](const MergeParams& params, const LaunchContext& launch_context) {
        return LaunchStatus(LaunchMergeAttention(params, launch_context.cuda_stream));
      });
}

}  // namespace

Lowerings AttentionLowerings() {
  static constexpr std::array<Lowering, 7> kLowerings = {{
      {v1::Node::kAttention, "flash_attn/hopper/decode", Flash<HopperDecodeSupports>,
       LowerHopperDecode},
      {v1::Node::kAttention, "flash_attn/hopper", Flash<HopperPrefillSupports>, LowerHopperPrefill},
      {v1::Node::kAttention, "flash_attn/hopper/fp8", Flash<HopperFp8Supports>, LowerHopperFp8},
      {v1::Node::kAttention, "flash_attn/portable", Flash<PortableSupports>, LowerFlash},
      {v1::Node::kAttention, "mem_efficient", MemEfficientSupports, LowerMemEfficient},
      {v1::Node::kAttention, "math", MathSupports, LowerScalar},
      {v1::Node::kMergeAttention, "merge_attention", nullptr, LowerMerge},
  }};
  return kLowerings;
}

}  // namespace kernelwire::cuda
