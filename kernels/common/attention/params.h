#pragma once

#include <cstdint>

#include "base/data_type.h"
#include "kernels/common/data_fault.h"

namespace kernelwire {

// An operand of attention as [outer, rows, heads, last], in elements. Outer is the batch or the
// page. A ragged tensor has its tokens as rows and an outer stride of 0, like any dimension that
// is broadcast. Absent if it has no type.
struct AttentionTensor {
  void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t outer_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t last_stride = 0;

  KW_HOST_DEVICE bool present() const { return type != DataType::kUnset; }
  KW_HOST_DEVICE int64_t Offset(int64_t outer, int64_t row, int64_t head) const {
    return outer * outer_stride + row * row_stride + head * head_stride;
  }
};

// One sequence of the batch, after its lengths, offsets and pages were checked. Kernels trust it.
struct Sequence {
  int32_t q_begin = 0;  // Its first row in a ragged q, o and lse; 0 otherwise.
  int32_t q_len = 0;
  int32_t q_rows = 0;    // How many rows of o it writes. Those from q_len on get 0.
  int32_t kv_begin = 0;  // Its first row in a ragged k and v; 0 otherwise.
  int32_t kv_len = 0;
  int32_t q_position = 0;  // The key position of its query 0.
};

inline constexpr int32_t kUnboundedWindow = 1 << 30;

// What every attention kernel takes. Lengths and |q_position| are below 2^29.
struct AttentionParams {
  int32_t batch = 0;
  int32_t q_heads = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  int32_t v_head_dim = 0;
  int32_t q_rows = 0;   // q's rows: the padded length, or all the tokens.
  int32_t kv_rows = 0;  // k's rows: the padded length, all the tokens, or the page size.
  int32_t max_kv_len = 0;

  AttentionTensor q, k, v, o;
  AttentionTensor lse;      // Float32. Its last dimension is unused.
  AttentionTensor mask;     // The last dimension is the key.
  AttentionTensor softmax;  // Likewise.
  // The mask's own sizes. It covers every sequence, but maybe not q_rows and max_kv_len.
  int32_t mask_rows = 0;
  int32_t mask_keys = 0;

  // One for each batch index, if any of their fields comes from a tensor. Otherwise null, and every
  // sequence is `uniform`.
  const Sequence* sequences = nullptr;
  Sequence uniform;
  bool ragged_q = false;
  // Hopper's prefill kernel writes no row of a sequence whose q_len is less, not even the zeros
  // past q_len. Another kernel takes those sequences.
  int32_t least_queries = 0;

  // Contiguous [batch, max_pages]. The entries that a sequence's kv_len reaches are valid.
  const int32_t* page_table = nullptr;
  int32_t max_pages = 0;
  int32_t pages = 0;

  // The sliding window: keys from position - left to position + right. Causal attention has right =
  // 0.
  int32_t window_left = kUnboundedWindow;
  int32_t window_right = kUnboundedWindow;

  double scale = 1;
  double softcap = 0;  // 0 is none.
  // Float32, indexed by outer (the batch) and head; for the scales, by KV head.
  AttentionTensor alibi_slopes, sinks, k_scale, v_scale;

  float dropout = 0;  // 0 unless training.
  const int64_t* dropout_seed = nullptr;
  const int64_t* dropout_offset = nullptr;

  KW_HOST_DEVICE Sequence sequence(int32_t index) const {
    return sequences != nullptr ? sequences[index] : uniform;
  }
};

}  // namespace kernelwire
