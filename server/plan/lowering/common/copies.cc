#include "server/plan/lowering/common/copies.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/ir/data_type.h"
#include "server/plan/ir/strides.h"

namespace kernelwire {
namespace {

DataType ExactComputeType(DataType type) {
  if (!IsFloat(type)) return DataType::kInt64;
  return type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
}

absl::Status CopyParts(const v1::Concatenate& concatenate, ValueId whole, VariantBuilder& builder) {
  for (const Operation& copy : CopiesOfParts(concatenate, whole, builder)) {
    ABSL_RETURN_IF_ERROR(builder.Lower(copy));
  }
  return absl::OkStatus();
}

absl::Status LowerConcatenate(const Operation& operation, VariantBuilder& builder) {
  const v1::Concatenate& concatenate = operation.node.concatenate();
  const auto output = static_cast<ValueId>(concatenate.output());
  const Value& result = builder.value(output);
  if (!IsSubByte(result.type)) return CopyParts(concatenate, output, builder);

  // A part of another float type must be rounded only once.
  const bool rounds =
      IsFloat(result.type) && std::ranges::any_of(concatenate.inputs(), [&](int64_t id) {
        return builder.value(id).type != result.type;
      });
  const DataType wide = rounds ? DataType::kFloat64 : ByteAddressable(result.type);
  builder.Note(absl::StrCat("joined as ", wide, ": parts of ", result.type, " may share bytes"));
  const ValueId joined = builder.Temporary(wide, result.dims);
  ABSL_RETURN_IF_ERROR(CopyParts(concatenate, joined, builder));
  return builder.Copy(joined, output);
}

}  // namespace

Operation CopyOperation(ValueId from, DataType from_type, ValueId to) {
  Operation operation;
  operation.node.set_compute_data_type(ToProto(ExactComputeType(from_type)));
  v1::Pointwise& identity = *operation.node.mutable_pointwise();
  identity.set_mode(v1::POINTWISE_MODE_IDENTITY);
  identity.add_inputs(from);
  identity.set_output(to);
  return operation;
}

std::vector<Operation> CopiesOfParts(const v1::Concatenate& concatenate, ValueId whole,
                                     VariantBuilder& builder) {
  std::vector<Operation> copies;
  const Dims& strides = builder.value(whole).strides;
  Dim begin = 0;
  for (const int64_t input : concatenate.inputs()) {
    const Value& value = builder.value(input);
    const ValueId part =
        builder.View(whole, value.dims, strides, begin * strides[concatenate.axis()]);
    copies.push_back(CopyOperation(static_cast<ValueId>(input), value.type, part));
    begin = begin + value.dims[concatenate.axis()];
  }
  return copies;
}

Lowerings CopyLowerings() {
  static constexpr std::array kLowerings = {
      Lowering{.op = v1::Node::kConcatenate, .kernel = "concatenate", .lower = LowerConcatenate},
  };
  return kLowerings;
}

}  // namespace kernelwire
