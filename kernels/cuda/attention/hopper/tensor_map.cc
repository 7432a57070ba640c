#include "kernels/cuda/attention/hopper/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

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
  std::array<cuuint64_t, 4> dims = {static_cast<cuuint64_t>(extent.columns), 1, 1, 1};
  std::array<cuuint64_t, 3> stride_bytes = {16, 16, 16};  // Any that is legal, for a size of 1.
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] <= 1 || strides[i] == 0) continue;
    dims[i + 1] = sizes[i];
    stride_bytes[i] = BytesOf(tensor.type, strides[i]);
  }
  const std::array<cuuint32_t, 4> box = {kPanelColumns, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, dims.size(), tensor.data, dims.data(),
             stride_bytes.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace kernelwire::cuda::hopper
