#include <algorithm>

#include "kernels/cuda/attention/hopper/prefill/kernel.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr Tiling kFp8Short128{.head_dim = 128,
                              .consumers = 1,
                              .block_keys = 64,
                              .q_stages = 2,
                              .kv_stages = 3,
                              .blocks_per_sm = 2};
constexpr Tiling kFp8Tiling128{.head_dim = 128,
                               .consumers = 2,
                               .block_keys = 128,
                               .q_stages = 1,
                               .kv_stages = 4,
                               .q_in_registers = true};
constexpr Tiling kFp8Tiling256{
    .head_dim = 256, .consumers = 2, .block_keys = 96, .q_stages = 2, .kv_stages = 2};

}  // namespace

cudaError_t LaunchFp8Prefill(const PrefillCall& call) {
  constexpr DataType kType = DataType::kFp8E4M3;
  if (std::max(call.params.head_dim, call.params.v_head_dim) > 128) {
    return LaunchTiled<kType, kFp8Tiling256>(call);
  }
  return call.mean.Prefers(kFp8Short128, kFp8Tiling128, call.launch)
             ? LaunchTiled<kType, kFp8Short128>(call)
             : LaunchTiled<kType, kFp8Tiling128>(call);
}

}  // namespace kernelwire::cuda::hopper
