#pragma once

#include "base/data_type.h"
#include "kernelwire/v1/tensor.pb.h"

namespace kernelwire {

static_assert(static_cast<int>(DataType::kInt4) == v1::DATA_TYPE_INT4);
static_assert(kDataTypeCount == v1::DataType_MAX);

inline v1::DataType ToProto(DataType type) { return static_cast<v1::DataType>(type); }

// A number outside the enum reads as unset.
inline DataType FromProto(v1::DataType type) {
  return v1::DataType_IsValid(type) ? static_cast<DataType>(type) : DataType::kUnset;
}

}  // namespace kernelwire
