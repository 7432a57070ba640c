#include "server/plan/lowering/lowering.h"

#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/plan/lowering/common/copies.h"

namespace kernelwire {

absl::Status VariantBuilder::Copy(ValueId from, ValueId to) {
  return Lower(CopyOperation(from, value(from).type, to));
}

absl::StatusOr<ValueId> VariantBuilder::Contiguous(ValueId id, DataType type,
                                                   std::string_view operand) {
  const Value& original = value(id);
  if (original.type == type && original.IsContiguous()) return id;
  Note(absl::StrCat("copied ", operand, ": the kernel takes contiguous ", type));
  const ValueId contiguous = Temporary(type, original.dims);
  ABSL_RETURN_IF_ERROR(Copy(id, contiguous));
  return contiguous;
}

}  // namespace kernelwire
