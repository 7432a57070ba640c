#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "base/data_type.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// What the choice of an attention kernel depends on, at the largest sizes of the variant.
struct AttentionProblem {
  static AttentionProblem Of(const Operation& operation, const VariantBuilder& builder);

  // Float16 or bfloat16, if each of q, k and v is of that type or FP8. Otherwise unset.
  DataType HalfType() const;
  int64_t rows_per_kv_head() const { return q_rows * (heads / kv_heads); }

  DataType q_type = DataType::kUnset;
  DataType k_type = DataType::kUnset;
  DataType v_type = DataType::kUnset;
  DataType o_type = DataType::kUnset;
  // Whether any of these types, or the compute type, is float64.
  bool in_float64 = false;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t q_rows = 0;
  int64_t keys = 0;
  int64_t head_dim = 0;
  int64_t v_head_dim = 0;
  bool returns_softmax = false;
};

// Refuses a back end that the graph does not allow.
absl::Status CheckAllowed(const Operation& operation, v1::AttentionBackend backend);

}  // namespace kernelwire
