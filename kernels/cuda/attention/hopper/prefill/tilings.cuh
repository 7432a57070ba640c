#pragma once

// The tilings for 16-bit queries, and the choice among them. Each has the stages that fit shared
// memory, where a general one also needs room for the mask.

#include <algorithm>

#include "kernels/cuda/attention/hopper/prefill/kernel.cuh"
#include "kernels/cuda/attention/hopper/prefill/mean_sequence.h"

namespace kernelwire::cuda::hopper {

// For short sequences, and for calls with too few tiles for the GPU: several small blocks share an
// SM, each with a sequence of its own.
constexpr Tiling Short64(bool general) {
  return {.head_dim = 64,
          .consumers = 1,
          .block_keys = 64,
          .q_stages = 2,
          .kv_stages = general ? 2 : 3,
          .blocks_per_sm = 3,
          .general = general};
}
constexpr Tiling Short128(bool general) {
  return {.head_dim = 128,
          .consumers = 1,
          .block_keys = 64,
          .q_stages = general ? 1 : 2,
          .kv_stages = 2,
          .blocks_per_sm = 2,
          .general = general};
}

// At head_dim 64 the softmax takes longer than the matmuls, so it needs more consumers to hide.
constexpr Tiling Tall64(bool general) {
  return {.head_dim = 64,
          .consumers = 4,
          .block_keys = 64,
          .q_stages = 2,
          .kv_stages = general ? 3 : 4,
          .general = general};
}
inline constexpr Tiling kLong64{
    .head_dim = 64, .consumers = 3, .block_keys = 128, .q_stages = 2, .kv_stages = 4};
// For sequences that are one tile and one block.
inline constexpr Tiling kMedium64{
    .head_dim = 64, .consumers = 2, .block_keys = 128, .q_stages = 2, .kv_stages = 4};

constexpr Tiling Long128(bool general) {
  return {.head_dim = 128,
          .consumers = 2,
          .block_keys = 128,
          .q_stages = 1,
          .kv_stages = general ? 2 : 3,
          .q_in_registers = !general,
          .general = general};
}
constexpr Tiling Long192(bool general) {
  return {.head_dim = 192,
          .v_head_dim = 128,
          .consumers = 2,
          .block_keys = general ? 64 : 128,
          .q_stages = general ? 2 : 1,
          .kv_stages = 2,
          .general = general};
}
constexpr Tiling Long256(bool general) {
  return {.head_dim = 256,
          .consumers = 2,
          .block_keys = 64,
          .q_stages = 1,
          .kv_stages = 2,
          .general = general};
}

constexpr Tiling Fp8Cache(int head_dim, bool general) {
  return {.head_dim = head_dim,
          .v_head_dim = head_dim,
          .consumers = 2,
          .block_keys = head_dim > 128 ? 32 : (general ? 64 : 128),
          .q_stages = 1,
          .kv_stages = 2,
          .fp8_stages = head_dim == 128 && !general ? 1 : 2,
          .general = general};
}

template <DataType kType, bool kGeneral>
cudaError_t Launch64(const PrefillCall& call) {
  const MeanSequence& mean = call.mean;
  if (!kGeneral && mean.JustFits(kMedium64)) return LaunchTiled<kType, kMedium64>(call);
  const double tall = kTallCost * mean.Scores(Tall64(kGeneral));
  const double best = kGeneral ? tall : std::min(tall, mean.Scores(kLong64));
  if (kShortCost * mean.Scores(Short64(kGeneral)) < best ||
      mean.HasFewTiles(kLong64, call.launch)) {
    return LaunchTiled<kType, Short64(kGeneral)>(call);
  }
  return best == tall ? LaunchTiled<kType, Tall64(kGeneral)>(call)
                      : LaunchTiled<kType, kLong64>(call);
}

template <DataType kType, bool kGeneral>
cudaError_t Launch128(const PrefillCall& call) {
  const bool is_short = call.mean.Prefers(Short128(kGeneral), Long128(kGeneral), call.launch);
  return is_short ? LaunchTiled<kType, Short128(kGeneral)>(call)
                  : LaunchTiled<kType, Long128(kGeneral)>(call);
}

template <DataType kType>
cudaError_t LaunchHalfPrefill(const PrefillCall& call) {
  const AttentionParams& params = call.params;
  const int head_dim = std::max(params.head_dim, params.v_head_dim);
  const bool general = AltersScores(params) || params.dropout > 0;
  if (IsOcpFp8(params.k.type)) {
    // Widening bounds the widest heads, so they have no use for a plain variant.
    if (head_dim > 128) return LaunchTiled<kType, Fp8Cache(256, true)>(call);
    if (general) return LaunchTiled<kType, Fp8Cache(128, true)>(call);
    if (head_dim <= 64) return LaunchTiled<kType, Fp8Cache(64, false)>(call);
    return LaunchTiled<kType, Fp8Cache(128, false)>(call);
  }
  if (head_dim <= 64) return general ? Launch64<kType, true>(call) : Launch64<kType, false>(call);
  if (head_dim <= 128)
    return general ? Launch128<kType, true>(call) : Launch128<kType, false>(call);
  if (params.head_dim <= 192 && params.v_head_dim <= 128) {
    return general ? LaunchTiled<kType, Long192(true)>(call)
                   : LaunchTiled<kType, Long192(false)>(call);
  }
  return general ? LaunchTiled<kType, Long256(true)>(call)
                 : LaunchTiled<kType, Long256(false)>(call);
}

}  // namespace kernelwire::cuda::hopper
