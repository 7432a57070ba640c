#include "server/plan/lowering/cuda/hopper/attention_latent.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/hopper/latent/latent.h"
#include "server/plan/ir/strides.h"
#include "server/plan/lowering/cuda/hopper/attention_problem.h"

namespace kernelwire::cuda {
namespace {

int64_t MostTiles(const HopperAttentionProblem& problem) {
  const int64_t sequences = std::max<int64_t>(problem.batch, 1);
  const int64_t full_tiles = problem.q_rows * problem.heads / hopper::kLatentTileRows;
  return full_tiles * (problem.q.ragged ? 1 : sequences) + sequences;
}

// Whether v is laid out as the first columns of k. Two inputs of a graph may be views of one
// resident tensor, so only a call's addresses can tell whether it is them.
bool LooksLikeFirstColumns(const HopperAttentionProblem& problem) {
  if (problem.attention.k() == problem.attention.v()) return true;
  return problem.v_head_dim < problem.head_dim && HasStrides(problem.v, problem.k.strides);
}

// For a call whose v lies elsewhere after all. `scratch` is the latent kernel's.
cudaError_t LaunchWithOwnValues(AttentionParams params, SequenceCheck check, std::byte* scratch,
                                const PortableLaunch& launch) {
  if (check.batch > 0) {
    params.sequences = check.sequences = reinterpret_cast<Sequence*>(scratch);
    const cudaError_t error = LaunchSequenceCheck(check, launch.stream);
    if (error != cudaSuccess) return error;
  }
  return LaunchWideAttention(params, launch);
}

}  // namespace

absl::Status HopperLatentSupports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  if (!LooksLikeFirstColumns(problem) || problem.v_head_dim > hopper::kLatentValueHeadDim) {
    return Decline("it needs v to be a view of up to ", hopper::kLatentValueHeadDim,
                   " of k's first columns");
  }
  if (problem.o_type != problem.HalfType() || problem.v_type != problem.k_type) {
    return problem.DeclineTypes("one 16-bit type, or FP8 for q or for k and v");
  }
  // A copy would part v from k.
  for (const Value* cache : {&problem.k, &problem.v}) {
    if (!cache->HasAlignedRows(hopper::kRowAlignmentBytes) ||
        !FillsMultipleOf(hopper::kRowAlignmentBytes, cache->type, cache->dim(-1))) {
      return Decline("it needs the rows of k and v aligned to, and a multiple of, ",
                     hopper::kRowAlignmentBytes, " bytes");
    }
  }
  if (problem.drops()) return Decline("it takes no dropout");
  // It numbers a sequence's rows, and the blocks of keys of all tiles, in 32 bits.
  constexpr int64_t kMost = 1 << 30;
  if (problem.q_rows > kMost / problem.heads ||
      MostTiles(problem) > kMost / (problem.keys / hopper::kLatentBlockKeys + 4)) {
    return Decline("it has too many queries and keys");
  }
  return absl::OkStatus();
}

absl::Status LowerHopperLatent(const Operation& operation, VariantBuilder& builder) {
  const DeviceInfo& device = builder.device();
  const HopperAttentionProblem problem(operation, builder);
  const ValueId scratch = builder.Temporary(
      DataType::kUint8, {hopper::LatentScratchBytes(MostTiles(problem), device.processors)});
  if (problem.attention.k() != problem.attention.v()) {
    builder.Note("runs mem_efficient in a call whose v does not start where k does");
  }
  const AttentionOperands::Needs needs{.row_alignment_bytes = hopper::kRowAlignmentBytes,
                                       .q_type = problem.HalfType(),
                                       .checks_sequences = true};
  return LowerHopperAttention(operation, needs, builder,
                              [scratch, shared_bytes = device.shared_memory_bytes](
                                  auto& operands, auto& context, auto launch) {
                                const AttentionParams params = operands.Resolve(context);
                                const SequenceCheck check = operands.ResolveCheck(context);
                                auto* const bytes = static_cast<std::byte*>(context[scratch].data);
                                if (params.v.data == params.k.data)
                                  return hopper::LaunchLatent(params, check, bytes, launch);
                                return LaunchWithOwnValues(
                                    params, check, bytes,
                                    {.stream = launch.stream, .shared_memory_bytes = shared_bytes});
                              });
}

}  // namespace kernelwire::cuda
