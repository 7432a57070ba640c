#include "server/plan/lowering/common/attention/problem.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "graph/ir/data_type.h"
#include "server/plan/lowering/common/attention/axes.h"

namespace kernelwire {

AttentionProblem AttentionProblem::Of(const Operation& operation, const VariantBuilder& builder) {
  const v1::Attention& attention = operation.node.attention();
  const Value& q = builder.value(attention.q());
  const Value& k = builder.value(attention.k());
  const Value& v = builder.value(attention.v());
  const Value& o = builder.value(attention.o());
  const DataType compute_type = FromProto(operation.node.compute_data_type());
  const std::array types = {q.type, k.type, v.type, o.type, compute_type};
  const Dim pages = attention.has_page_table() ? builder.value(attention.page_table()).dim(-1) : 1;
  return {
      .q_type = q.type,
      .k_type = k.type,
      .v_type = v.type,
      .o_type = o.type,
      .in_float64 = std::ranges::count(types, DataType::kFloat64) > 0,
      .batch = builder.Largest(q.ragged ? builder.value(q.ragged->offsets).dim(0) - 1 : q.dim(0)),
      .heads = builder.Largest(q.dim(kVectorAxes.head)),
      .kv_heads = builder.Largest(k.dim(kVectorAxes.head)),
      .q_rows = builder.Largest(q.dim(kVectorAxes.row)),
      .keys = builder.Largest(k.dim(kVectorAxes.row) * pages),
      .head_dim = builder.Largest(q.dim(-1)),
      .v_head_dim = builder.Largest(v.dim(-1)),
      .returns_softmax = attention.has_softmax()};
}

DataType AttentionProblem::HalfType() const {
  for (const DataType half : {q_type, k_type, v_type, o_type, DataType::kBFloat16}) {
    const auto fits = [half](DataType type) { return type == half || IsOcpFp8(type); };
    if (IsHalf(half) && fits(q_type) && fits(k_type) && fits(v_type)) return half;
  }
  return DataType::kUnset;
}

absl::Status CheckAllowed(const Operation& operation, v1::AttentionBackend backend) {
  const auto& allowed = operation.node.attention().backends();
  if (allowed.empty() || std::ranges::count(allowed, backend) > 0) return absl::OkStatus();
  const auto append_name = [](std::string* out, int number) {
    *out += absl::AsciiStrToLower(
        absl::StripPrefix(v1::AttentionBackend_Name(number), "ATTENTION_BACKEND_"));
  };
  return Decline("the graph allows only ", absl::StrJoin(allowed, " and ", append_name));
}

}  // namespace kernelwire
