// The tilings of mem_efficient in float32. Wider heads take fewer keys at a time, to fit sm_86.

#include <algorithm>

#include "kernels/cuda/attention/portable/flash.cuh"

namespace kernelwire::cuda {
namespace {

TileKernel Choose(const AttentionParams& params) {
  constexpr DataType kType = DataType::kFloat32;
  const int32_t head_dim = std::max(params.head_dim, params.v_head_dim);
  const bool decodes = MeanPackedRows(params) <= kDecodeRows;
  if (head_dim <= 64) {
    return decodes ? kFlashKernel<kType, 64, kDecodeRows, 64> : kFlashKernel<kType, 64, 64, 64>;
  }
  if (head_dim <= 128) {
    return decodes ? kFlashKernel<kType, 128, kDecodeRows, 64> : kFlashKernel<kType, 128, 64, 32>;
  }
  return kFlashKernel<kType, kMaxFlashHeadDim, 64, 16>;
}

}  // namespace

cudaError_t LaunchFloat32Attention(const AttentionParams& params, const PortableLaunch& launch) {
  return LaunchTiles(Choose(params), params, launch);
}

}  // namespace kernelwire::cuda
