#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/attention/hopper/decode/launch.h"
#include "server/plan/lowering/cuda/hopper/attention.h"
#include "server/plan/lowering/cuda/hopper/attention_prefill.h"
#include "server/plan/lowering/cuda/hopper/attention_problem.h"

namespace kernelwire::cuda {
namespace {

// More queries fill the prefill kernel's tiles.
constexpr int kFewQueries = 64;
constexpr int64_t kPrefillTileRows = 128;
// On a long cache, splitting the keys repays the merge of many rows.
constexpr int64_t kLongCache = 1024;
// With more queries, the prefill kernel's warps are mostly full.
constexpr int kHalfAWarpOfQueries = 8;

int64_t MeanLength(const Value& operand, int64_t rows, int64_t batch) {
  return operand.ragged ? CeilDiv(rows, std::max<int64_t>(batch, 1)) : rows;
}

// The decode kernel takes longer to go from one sequence to the next.
bool HasManyShortSequences(const HopperAttentionProblem& problem, const DeviceInfo& device) {
  return MeanLength(problem.q, problem.q_rows, problem.batch) > kHalfAWarpOfQueries &&
         MeanLength(problem.k, problem.keys, problem.batch) < kLongCache &&
         problem.batch * problem.kv_heads > device.processors;
}

// Whether the decode kernel is the faster for sequences of the mean lengths.
bool SuitsMeanSequence(const HopperAttentionProblem& problem, const DeviceInfo& device) {
  const int64_t queries = MeanLength(problem.q, problem.q_rows, problem.batch);
  const int64_t keys = MeanLength(problem.k, problem.keys, problem.batch);
  if (queries * (problem.heads / problem.kv_heads) <= hopper::kDecodeTileRows) return true;
  if (keys < kLongCache) return false;
  const int64_t prefill_tiles = problem.batch * problem.heads * CeilDiv(queries, kPrefillTileRows);
  return queries <= kFewQueries || (2 * prefill_tiles <= device.processors && keys >= 8 * queries);
}

// Whether ragged queries may be a mix of decode steps and prompts.
bool MayBeMixed(const HopperAttentionProblem& problem) {
  return problem.q.ragged && problem.batch > 1 && problem.q_rows > kFewQueries;
}

absl::Status CheckLengths(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  const bool has_prefill = HopperPrefillSupports(operation, builder).ok();
  if (MayBeMixed(problem)) {
    const int64_t all_keys = problem.keys * (problem.k.ragged ? 1 : problem.batch);
    if (all_keys < 2 * problem.q_rows) return Decline("it needs twice as many keys as queries");
    if (has_prefill) return absl::OkStatus();
  }
  if (has_prefill && HasManyShortSequences(problem, builder.device())) {
    return Decline("flash_attn/hopper is faster on many short sequences");
  }
  if (SuitsMeanSequence(problem, builder.device())) return absl::OkStatus();
  return Decline("a KV head has ", problem.rows_per_kv_head(),
                 " query rows, and it takes more than ", hopper::kDecodeTileRows,
                 " only for few queries on a long cache");
}

// Whether a call that may be mixed is worth the second launch. A sequence can have more queries
// than this supposes only if others are empty, and decode then takes it too.
bool NeedsPrefill(const AttentionParams& params, int multiprocessors) {
  const int64_t queries = params.q_rows - (params.batch - 1);
  const int64_t tiles = CeilDiv(queries * params.q_heads, kPrefillTileRows);
  // Decode is slow on so many rows, but it splits the keys.
  const bool wants_split = params.max_kv_len >= kLongCache && 8 * tiles <= multiprocessors;
  return params.ragged_q && queries > kFewQueries && !wants_split;
}

// The kernel counts rows, and the blocks of keys of all tiles, in 32 bits. Its smallest tiles and
// blocks make up to 32 times as many of them as this reckons with.
absl::Status CheckWork(const HopperAttentionProblem& problem) {
  constexpr int64_t kMost = 1 << 25;
  const int64_t rows = problem.rows_per_kv_head();
  const int64_t more_tiles =
      rows / hopper::kDecodeTileRows * (problem.q.ragged ? 1 : problem.batch);
  const int64_t tiles = more_tiles + (problem.k.ragged ? 1 : problem.batch);
  if (std::max(rows, problem.batch) > kMost || tiles > kMost / (problem.keys / 32 + 1)) {
    return Decline("it has too many queries for so many keys");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status HopperDecodeSupports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  ABSL_RETURN_IF_ERROR(CheckLengths(operation, builder));
  ABSL_RETURN_IF_ERROR(CheckWork(problem));
  if (problem.drops()) return Decline("it takes no dropout");
  return problem.CheckHalfTypes();
}

absl::Status LowerHopperDecode(const Operation& operation, VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  const ValueId scratch = builder.Temporary(
      DataType::kUint8,
      {hopper::DecodeScratchBytes(problem.rows_per_kv_head(), problem.widest_head_dim(),
                                  builder.device().processors)});
  std::optional<ValueId> sequences;
  std::optional<HopperPrefill> prefill;
  if (MayBeMixed(problem) && HopperPrefillSupports(operation, builder).ok()) {
    builder.Note(absl::StrCat("leaves sequences of more than ", kFewQueries,
                              " queries to flash_attn/hopper"));
    sequences = builder.Temporary(DataType::kUint8, {problem.batch, int64_t{sizeof(Sequence)}});
    prefill.emplace(problem, builder);
  }
  AttentionOperands::Needs needs = problem.HalfNeeds();
  needs.checks_sequences = true;
  return LowerHopperAttention(
      operation, needs, builder, [=](auto& operands, auto& context, hopper::Launch launch) {
        AttentionParams params = operands.Resolve(context);
        SequenceCheck check = operands.ResolveCheck(context);
        const bool is_mixed = sequences && NeedsPrefill(params, launch.multiprocessors);
        if (is_mixed) {
          params.least_queries = kFewQueries + 1;
          params.sequences = check.sequences = static_cast<Sequence*>(context[sequences].data);
        }
        const cudaError_t error =
            hopper::LaunchDecode(params, check, context[scratch].data, launch);
        if (error != cudaSuccess || !is_mixed) return error;
        launch.dependent = true;
        return prefill->Launch(params, context, launch);
      });
}

}  // namespace kernelwire::cuda
