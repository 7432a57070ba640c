#include "kernels/cuda/hopper/tensor_map.h"

#include <cudaTypedefs.h>

namespace kernelwire::cuda::hopper {
namespace {

// Looked up at run time, because the server does not link the driver.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMapSwizzle SwizzleFor(int box_bytes) {
  if (box_bytes == kPanelBytes) return CU_TENSOR_MAP_SWIZZLE_128B;
  return box_bytes == kPanelBytes / 2 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

}  // namespace

cudaError_t EncodeTensorMap(const RowLayout& layout, Box box, CUtensorMap* map) {
  static const auto encode = FindEncoder();
  if (encode == nullptr) return cudaErrorInsufficientDriver;

  std::array<cuuint64_t, 4> dims = {static_cast<cuuint64_t>(layout.row_bytes), 1, 1, 1};
  std::array<cuuint64_t, 3> stride_bytes = {16, 16, 16};  // Any that is legal, for a size of 1.
  for (size_t i = 0; i < layout.axes.size(); ++i) {
    const RowLayout::Axis& axis = layout.axes[i];
    if (axis.size <= 1 || axis.stride_bytes == 0) continue;
    dims[i + 1] = axis.size;
    stride_bytes[i] = axis.stride_bytes;
  }
  const std::array<cuuint32_t, 4> box_dims = {static_cast<cuuint32_t>(box.bytes),
                                              static_cast<cuuint32_t>(box.rows), 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  const CUresult result = encode(
      map, CU_TENSOR_MAP_DATA_TYPE_UINT8, dims.size(), const_cast<void*>(layout.data), dims.data(),
      stride_bytes.data(), box_dims.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      SwizzleFor(box.bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace kernelwire::cuda::hopper
