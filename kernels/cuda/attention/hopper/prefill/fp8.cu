#include <algorithm>

#include "kernels/cuda/attention/hopper/prefill/kernel.cuh"
#include "kernels/cuda/attention/hopper/prefill/transpose_values.cuh"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda::hopper {
namespace {

constexpr Tiling kFp8Tiling128{
    .head_dim = 128, .consumers = 3, .block_keys = 96, .q_stages = 2, .kv_stages = 4};
constexpr Tiling kFp8Tiling256{
    .head_dim = 256, .consumers = 2, .block_keys = 96, .q_stages = 1, .kv_stages = 2};

}  // namespace

cudaError_t LaunchFp8Prefill(const AttentionParams& params, void* transposed,
                             const Launch& launch) {
  const int64_t keys = TransposedKeys(params.max_kv_len);
  AttentionParams turned = params;
  turned.v = {.data = transposed,
              .type = params.v.type,
              .outer_stride = keys * params.v_head_dim * params.kv_heads,
              .row_stride = keys,
              .head_stride = keys * params.v_head_dim,
              .last_stride = 1};
  const unsigned blocks = BlocksFor(params.batch * turned.v.outer_stride / 64, kTransposeThreads);
  TransposeValues<<<blocks, kTransposeThreads, 0, launch.stream>>>(params, turned.v);

  return std::max(params.head_dim, params.v_head_dim) <= 128
             ? LaunchTiled<DataType::kFp8E4M3, kFp8Tiling128>(turned, launch)
             : LaunchTiled<DataType::kFp8E4M3, kFp8Tiling256>(turned, launch);
}

}  // namespace kernelwire::cuda::hopper
