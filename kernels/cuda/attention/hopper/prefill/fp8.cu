#include <algorithm>

#include "kernels/cuda/attention/hopper/prefill/kernel.cuh"

namespace kernelwire::cuda::hopper {
namespace {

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
  return std::max(call.params.head_dim, call.params.v_head_dim) <= 128
             ? LaunchTiled<DataType::kFp8E4M3, kFp8Tiling128>(call)
             : LaunchTiled<DataType::kFp8E4M3, kFp8Tiling256>(call);
}

}  // namespace kernelwire::cuda::hopper
