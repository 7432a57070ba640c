#include "kernels/cuda/attention/hopper/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>
#include <numeric>

namespace kernelwire::cuda::hopper {
namespace {

// Looked up at run time, because the server does not link the driver.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

cudaError_t EncodeTensorMap(const AttentionTensor& tensor, TensorExtent extent, int box_rows,
                            CUtensorMap* map) {
  static const auto encode = FindEncoder();
  if (encode == nullptr) return cudaErrorInsufficientDriver;

  const std::array sizes = {extent.rows, extent.heads, extent.outer};
  const std::array strides = {tensor.row_stride, tensor.head_stride, tensor.outer_stride};
  std::array<cuuint64_t, 4> dims = {static_cast<cuuint64_t>(BytesOf(tensor.type, extent.columns)),
                                    1, 1, 1};
  std::array<cuuint64_t, 3> stride_bytes = {16, 16, 16};  // Any that is legal, for a size of 1.
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] <= 1 || strides[i] == 0) continue;
    dims[i + 1] = sizes[i];
    stride_bytes[i] = BytesOf(tensor.type, strides[i]);
  }
  const std::array<cuuint32_t, 4> box = {kPanelBytes, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, dims.size(), tensor.data, dims.data(),
             stride_bytes.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t CacheMaps::Encode(const AttentionParams& params, int block_keys) {
  const bool paged = params.page_table != nullptr;
  const int32_t outer = paged ? params.pages : params.batch;
  box_rows = paged && params.kv_rows > 0 ? std::gcd(params.kv_rows, block_keys) : block_keys;
  const auto encode = [&](AttentionTensor cache, int32_t columns, CUtensorMap* map) {
    // TMA cannot describe an empty tensor. No key is visible then, so any memory can stand in.
    if (outer == 0 || params.kv_rows == 0) {
      cache = {.data = params.q.data, .type = DataType::kUint8};
      columns = 1;
    }
    return EncodeTensorMap(cache, {outer, params.kv_rows, params.kv_heads, columns}, box_rows, map);
  };
  const cudaError_t error = encode(params.k, params.head_dim, &k);
  return error != cudaSuccess ? error : encode(params.v, params.v_head_dim, &v);
}

}  // namespace kernelwire::cuda::hopper
