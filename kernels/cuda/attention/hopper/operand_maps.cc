#include "kernels/cuda/attention/hopper/operand_maps.h"

#include <numeric>

namespace kernelwire::cuda::hopper {

cudaError_t EncodeTensorMap(const AttentionTensor& tensor, TensorExtent extent, Box box,
                            CUtensorMap* map) {
  const auto bytes = [&](int64_t elements) { return BytesOf(tensor.type, elements); };
  return EncodeTensorMap({.data = tensor.data,
                          .row_bytes = bytes(extent.columns),
                          .axes = {{{extent.rows, bytes(tensor.row_stride)},
                                    {extent.heads, bytes(tensor.head_stride)},
                                    {extent.outer, bytes(tensor.outer_stride)}}}},
                         box, map);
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
    return EncodeTensorMap(cache, {outer, params.kv_rows, params.kv_heads, columns},
                           {.rows = box_rows}, map);
  };
  const cudaError_t error = encode(params.k, params.head_dim, &k);
  return error != cudaSuccess ? error : encode(params.v, params.v_head_dim, &v);
}

}  // namespace kernelwire::cuda::hopper
