// The tilings of flash_attn/portable. Scores and output take up to 192 registers of a thread, and
// the tiles up to 96 KB, so that two blocks share a multiprocessor of an H100.

#include <algorithm>

#include "kernels/cuda/attention/portable/flash.cuh"

namespace kernelwire::cuda {
namespace {

template <DataType kType, int kHeadDim>
TileKernel ChooseRows(const AttentionParams& params, int multiprocessors) {
  constexpr int kKeys = kHeadDim <= 64 ? 128 : 64;
  const int64_t rows = MeanPackedRows(params);
  if (rows <= kDecodeRows) return kFlashKernel<kType, kHeadDim, kDecodeRows, kKeys>;
  if constexpr (kHeadDim <= 128) {
    // Tall tiles read shared memory half as often. They pay only if there are rows to fill them,
    // and enough tiles for two on each SM.
    if (rows > 64 && SlotsPerKvHead(params, 128) * params.kv_heads > multiprocessors) {
      return kFlashKernel<kType, kHeadDim, 128, kKeys>;
    }
  }
  return kFlashKernel<kType, kHeadDim, 64, kKeys>;
}

template <DataType kType>
TileKernel Choose(const AttentionParams& params, int multiprocessors) {
  const int32_t head_dim = std::max(params.head_dim, params.v_head_dim);
  if (head_dim <= 64) return ChooseRows<kType, 64>(params, multiprocessors);
  if (head_dim <= 128) return ChooseRows<kType, 128>(params, multiprocessors);
  return ChooseRows<kType, kMaxFlashHeadDim>(params, multiprocessors);
}

}  // namespace

cudaError_t LaunchFlashAttention(const AttentionParams& params, const PortableLaunch& launch) {
  const auto choose = params.q.type == DataType::kFloat16 ? Choose<DataType::kFloat16>
                                                          : Choose<DataType::kBFloat16>;
  return LaunchTiles(choose(params, launch.multiprocessors), params, launch);
}

}  // namespace kernelwire::cuda
