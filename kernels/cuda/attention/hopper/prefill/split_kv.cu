#include <algorithm>
#include <cstdint>

#include "kernels/common/attention/rules.h"
#include "kernels/common/half_pair.h"
#include "kernels/cuda/attention/hopper/prefill/split_kv.h"
#include "kernels/cuda/attention/split_merge.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kColumns = 8;
using Merge = SplitMerge<kColumns>;

int64_t Tokens(const AttentionParams& params) {
  return int64_t{params.ragged_q ? 1 : params.batch} * params.q_rows;
}

// The sequence that has a row of a ragged o. Called by a whole block.
__device__ int32_t SequenceOf(const AttentionParams& params, int32_t row) {
  int32_t begun = 0;
  for (int32_t first = 0; first < params.batch; first += kThreads) {
    const int32_t batch = first + static_cast<int32_t>(threadIdx.x);
    begun += __syncthreads_count(batch < params.batch && params.sequence(batch).q_begin <= row);
  }
  return max(begun - 1, 0);  // None has begun if the first offset is bad.
}

// A block takes some of one token's heads, and a thread kColumns of a head.
template <DataType kType>
__global__ void __launch_bounds__(kThreads)
    MergePartialRows(const __grid_constant__ AttentionParams params,
                     const __grid_constant__ PartialRows partials, Merge merge) {
  const int32_t row = blockIdx.x % params.q_rows;
  const int place = ((blockIdx.y * kWarps + Warp()) * merge.width() + merge.index()) * kColumns;
  const int head = min(place / params.v_head_dim, params.q_heads - 1);
  const int column = place % params.v_head_dim;
  AdmitNextKernel();
  AwaitEarlierKernels();
  const int32_t batch = params.ragged_q ? SequenceOf(params, row) : blockIdx.x / params.q_rows;
  if (params.sequence(batch).q_len < params.least_queries) return;

  const auto [state, sums] = merge.Run([&](int split) {
    const auto offset = [&](const AttentionTensor& tensor) {
      return tensor.Offset(batch, row, split * params.q_heads + head);
    };
    const uint4 unit = *reinterpret_cast<const uint4*>(static_cast<uint16_t*>(partials.o.data) +
                                                       offset(partials.o) + column);
    PartialOutput<kColumns> part{
        .state = static_cast<const SoftmaxState*>(partials.states.data)[offset(partials.states)]};
    DecodePair<kType>(unit.x, part.columns[0], part.columns[1]);
    DecodePair<kType>(unit.y, part.columns[2], part.columns[3]);
    DecodePair<kType>(unit.z, part.columns[4], part.columns[5]);
    DecodePair<kType>(unit.w, part.columns[6], part.columns[7]);
    return part;
  });
  if (Lane() >= merge.width() || place >= params.q_heads * params.v_head_dim) return;

  const ScoreRules<> rules(params, {}, batch, head);
  const auto [factor, lse] = rules.Finish(state.reference, state.sum);
  if (params.lse.present() && column == 0) {
    static_cast<float*>(params.lse.data)[params.lse.Offset(batch, row, head)] = lse;
  }
  const float scale = factor * rules.v_scale();
  const auto pair = [&](int i) {
    return scale == 0 ? 0 : EncodePair<kType>(sums[i] * scale, sums[i + 1] * scale);
  };
  uint16_t* to = static_cast<uint16_t*>(params.o.data) + params.o.Offset(batch, row, head) + column;
  *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace

int64_t UsefulPartialRows(int64_t rows, int64_t keys, int multiprocessors) {
  constexpr int64_t kMostRowsPerSm = 256;
  const int64_t most = multiprocessors * kMostRowsPerSm;
  if (keys < kLeastKeysToSplit || rows > most) return 0;
  return std::min(rows * (keys / kLeastSplitKeys), most);
}

PartialRows PartialRows::In(const SplitScratch& scratch, const AttentionParams& params,
                            int wanted) {
  const int64_t rows = Tokens(params) * params.q_heads;
  const int64_t splits = std::min<int64_t>(wanted, scratch.rows / std::max<int64_t>(rows, 1));
  if (splits <= 1) return {};
  const auto contiguous = [&](void* data, DataType type, int64_t columns) -> AttentionTensor {
    const int64_t row_stride = splits * params.q_heads * columns;
    return {.data = data,
            .type = type,
            .outer_stride = params.o.outer_stride != 0 ? params.q_rows * row_stride : 0,
            .row_stride = row_stride,
            .head_stride = columns,
            .last_stride = 1};
  };
  auto* const o = static_cast<uint16_t*>(scratch.data);
  return {.splits = static_cast<int32_t>(splits),
          .o = contiguous(o, params.o.type, params.v_head_dim),
          .states = contiguous(o + splits * rows * params.v_head_dim, DataType::kFloat32, 1)};
}

cudaError_t LaunchSplitMerge(const AttentionParams& params, const PartialRows& partials,
                             const Launch& launch) {
  const Merge merge(partials.splits);
  const int block_columns = kWarps * merge.width() * kColumns;
  const Grid grid{
      .blocks = dim3(Tokens(params), CeilDiv(params.q_heads * params.v_head_dim, block_columns)),
      .threads = kThreads,
      .shared_percent = kAllSharedMemoryPercent};
  return params.o.type == DataType::kFloat16 ? LaunchKernel<MergePartialRows<DataType::kFloat16>>(
                                                   grid, launch, params, partials, merge)
                                             : LaunchKernel<MergePartialRows<DataType::kBFloat16>>(
                                                   grid, launch, params, partials, merge);
}

}  // namespace kernelwire::cuda::hopper
