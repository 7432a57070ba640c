#include "server/plan/lowering/cuda/hopper/attention_problem.h"

#include <cstdint>

namespace kernelwire::cuda {

absl::Status HopperAttentionProblem::CheckDeviceAndSize(const DeviceInfo& device) const {
  if (device.compute_capability != hopper::kComputeCapability) {
    return Decline("the GPU is sm_", device.compute_capability, ", and it needs sm_90");
  }
  // The kernels number tiles and blocks, which have at least 32 rows, in 32 bits.
  constexpr int64_t kMost = 1 << 30;
  const int64_t q_blocks = q_rows / 32 * (q.ragged ? 1 : batch);
  if (q_blocks + batch > kMost / heads) return Decline("it has too many queries");
  if (!k.ragged && batch > kMost / (keys / 32 + 1)) {
    return Decline("it has too many keys");
  }
  return absl::OkStatus();
}

absl::Status HopperAttentionProblem::CheckHalfTypes() const {
  const auto fits = [&](DataType type) { return type == o_type || IsOcpFp8(type); };
  if (!IsHalf(o_type) || !fits(q_type) || !fits(k_type) || v_type != k_type) {
    return DeclineTypes("a 16-bit o, and inputs of its type or FP8, with k and v alike");
  }
  return absl::OkStatus();
}

absl::Status HopperAttentionProblem::CheckFp8CacheRows() const {
  if (!IsOcpFp8(k_type)) return absl::OkStatus();
  for (const Value* cache : {&k, &v}) {
    if (!cache->HasAlignedRows(hopper::kRowAlignmentBytes) ||
        !cache->dim(-1).IsMultipleOf(hopper::kRowAlignmentBytes)) {
      return Decline("it needs the rows of an FP8 cache aligned to, and a multiple of, ",
                     hopper::kRowAlignmentBytes, " bytes");
    }
  }
  return absl::OkStatus();
}

AttentionOperands::Needs HopperAttentionProblem::HalfNeeds() const {
  AttentionOperands::Needs needs = kHopperAttentionNeeds;
  needs.q_type = o_type;
  return needs;
}

absl::Status HopperAttentionProblem::DeclineTypes(std::string_view taken) const {
  return Decline("q, k, v and o are ", q_type, ", ", k_type, ", ", v_type, " and ", o_type,
                 ", and it takes ", taken);
}

}  // namespace kernelwire::cuda
