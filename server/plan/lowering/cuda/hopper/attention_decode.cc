#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/hopper/decode/launch.h"
#include "server/device/mailboxes.h"
#include "server/plan/lowering/cuda/hopper/attention.h"
#include "server/plan/lowering/cuda/hopper/attention_prefill.h"
#include "server/plan/lowering/cuda/hopper/attention_problem.h"

namespace kernelwire::cuda {
namespace {

static_assert(hopper::kDecodeMailboxBytes <= kStreamMailboxBytes);

// With more queries, the prefill kernel's warps are mostly full.
constexpr int kHalfAWarpOfQueries = 8;
// The decode kernel takes up to so many in a small batch, or where prefill would gather the cache.
constexpr int kFewQueries = 64;
// Of the decode kernel for few rows.
constexpr int kSmallestTileRows = 8;
// On a long cache, splitting the keys repays the merge of many rows.
constexpr int64_t kLongCache = 1024;
// Of all KV heads together. With fewer, the launches take most of the time.
constexpr int64_t kManyKeys = 1 << 17;

// Whether prefill is the faster for sequences of the mean lengths, if it reads the cache in place.
bool SuitsPrefill(const HopperAttentionProblem& problem, const DeviceInfo& device) {
  if (problem.mean_queries() <= kHalfAWarpOfQueries) return false;
  if (problem.mean_rows() > hopper::kDecodeTileRows) return true;
  // The decode kernel takes longer to go from one sequence to the next.
  const int64_t kv_heads = problem.batch * problem.kv_heads;
  if (problem.mean_keys() < kLongCache && kv_heads > device.processors) return true;
  // It also reads a mask score by score, and takes the keys of wide heads in small blocks.
  return (problem.attention.has_mask() || problem.widest_head_dim() > 128) &&
         kv_heads * problem.mean_keys() >= kManyKeys;
}

bool SuitsDecode(const HopperAttentionProblem& problem) {
  return problem.mean_rows() <= hopper::kDecodeTileRows ||
         (problem.mean_queries() <= kFewQueries && problem.mean_keys() >= kLongCache);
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
  if (has_prefill && HopperPrefill::ReadsInPlace(problem) &&
      SuitsPrefill(problem, builder.device())) {
    return Decline("flash_attn/hopper is faster with ", problem.mean_queries(), " queries");
  }
  if (SuitsDecode(problem)) return absl::OkStatus();
  return Decline("a KV head has ", problem.rows_per_kv_head(),
                 " query rows, and it takes more than ", hopper::kDecodeTileRows,
                 " only for few queries on a long cache");
}

// Whether a call that may be mixed is worth the second launch. A sequence can have more queries
// than this supposes only if others are empty, and decode then takes it too.
bool NeedsPrefill(const AttentionParams& params) {
  return params.ragged_q && params.q_rows - (params.batch - 1) > kFewQueries;
}

// The queries that decode's tiles should hold, if it takes all sequences. Those that do not divide
// evenly are supposed to range from one to about twice the mean.
int LikelyQueries(const AttentionParams& params) {
  if (!params.ragged_q) return params.q_rows;
  const int mean = CeilDiv(params.q_rows, params.batch);
  if (params.q_rows % params.batch == 0) return mean;
  return std::max(mean, CeilDiv(2 * params.q_rows, params.batch) - 1);
}

// How the two kernels share a call that may be mixed.
struct Division {
  int tile_queries;  // Of decode's tiles.
  int most_queries;  // Of its sequences.
};

// Sequences that seem to be of one length, such as drafts to verify, stay with decode up to
// `most_queries`. Of others it keeps what fills two of its fastest tiles, which are the smallest if
// there are too many queries for drafts alone.
Division Divide(const AttentionParams& params, int most_queries) {
  const int likely = LikelyQueries(params);
  if (params.q_rows % params.batch == 0 && likely <= most_queries) return {likely, most_queries};
  const int group = params.q_heads / params.kv_heads;
  if (group > hopper::FewRows(params)) return {1, most_queries};
  const int rows = likely <= kHalfAWarpOfQueries ? hopper::FewRows(params) : kSmallestTileRows;
  const int queries = std::clamp(rows / group, 1, kHalfAWarpOfQueries);
  return {queries, std::min(2 * queries, kHalfAWarpOfQueries)};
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

// Whether no step writes what the kernel reads to schedule its work, which it can then do early.
bool HasConstantOptions(const HopperAttentionProblem& problem, const VariantBuilder& builder) {
  const v1::Attention& attention = problem.attention;
  const auto is_constant = [&](bool is_present, int64_t id) {
    return !is_present || builder.IsReadOnly(static_cast<ValueId>(id));
  };
  for (const Value* operand : {&problem.q, &problem.k}) {
    if (operand->ragged && !builder.IsReadOnly(operand->ragged->offsets)) return false;
  }
  if (attention.has_page_table()) {
    // Any other table is copied first.
    const Value& table = builder.value(attention.page_table());
    if (table.type != DataType::kInt32 || !table.IsContiguous()) return false;
  }
  return is_constant(attention.has_page_table(), attention.page_table()) &&
         is_constant(attention.has_sinks(), attention.sinks()) &&
         is_constant(attention.has_v_scale(), attention.v_scale()) &&
         is_constant(attention.has_q_lens(), attention.q_lens()) &&
         is_constant(attention.has_kv_lens(), attention.kv_lens()) &&
         is_constant(attention.has_q_offset(), attention.q_offset());
}

}  // namespace

absl::Status HopperDecodeSupports(const Operation& operation, const VariantBuilder& builder) {
  const HopperAttentionProblem problem(operation, builder);
  ABSL_RETURN_IF_ERROR(problem.CheckDeviceAndSize(builder.device()));
  ABSL_RETURN_IF_ERROR(CheckLengths(operation, builder));
  ABSL_RETURN_IF_ERROR(CheckWork(problem));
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
  const int most_queries = HopperPrefill::ReadsInPlace(problem) ? kHalfAWarpOfQueries : kFewQueries;
  if (MayBeMixed(problem) && HopperPrefillSupports(operation, builder).ok()) {
    builder.Note("leaves the prompts among the sequences to flash_attn/hopper");
    sequences = builder.Temporary(DataType::kUint8, {problem.batch, int64_t{sizeof(Sequence)}});
    prefill.emplace(problem, /*multiplies_fp8=*/false, builder);
  }
  AttentionOperands::Needs needs = problem.HalfNeeds();
  needs.checks_sequences = true;
  const bool options_are_constant = HasConstantOptions(problem, builder);
  return LowerHopperAttention(
      operation, needs, builder, [=](auto& operands, auto& context, hopper::Launch launch) {
        AttentionParams params = operands.Resolve(context);
        SequenceCheck check = operands.ResolveCheck(context);
        const auto decode = [&](int queries) {
          return hopper::LaunchDecode(
              params, check, queries, options_are_constant,
              {context[scratch].data, MailboxesOf(context.launch_context())}, launch);
        };
        if (!sequences || !NeedsPrefill(params)) return decode(LikelyQueries(params));

        const Division division = Divide(params, most_queries);
        params.least_queries = division.most_queries + 1;
        params.sequences = check.sequences = static_cast<Sequence*>(context[sequences].data);
        SequenceCheck without_pages = check;
        without_pages.page_table = nullptr;  // Decode checks those of all sequences.
        const cudaError_t error = prefill->Launch(params, without_pages, context, launch);
        launch.dependent = true;
        return error == cudaSuccess ? decode(division.tile_queries) : error;
      });
}

}  // namespace kernelwire::cuda
