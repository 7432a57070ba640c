#include "graph/ir/scalar.h"

#include "base/element.h"

namespace kernelwire {
namespace {

// Its type, and its bits in that type.
struct Element {
  DataType type = DataType::kUnset;
  uint64_t code = 0;
};

template <typename Number>
Element Make(DataType type, Number value) {
  const uint64_t mask = ~uint64_t{0} >> (64 - BitsOf(type));
  return {type, Encode(type, value) & mask};
}

Element ElementOf(const v1::Scalar& scalar) {
  switch (scalar.value_case()) {
    case v1::Scalar::kFloat32:
      return Make<double>(DataType::kFloat32, scalar.float32());
    case v1::Scalar::kFloat16:
      return Make<double>(DataType::kFloat16, scalar.float16());
    case v1::Scalar::kBfloat16:
      return Make<double>(DataType::kBFloat16, scalar.bfloat16());
    case v1::Scalar::kFloat64:
      return Make<double>(DataType::kFloat64, scalar.float64());
    case v1::Scalar::kUint8:
      return Make<int64_t>(DataType::kUint8, scalar.uint8());
    case v1::Scalar::kInt8:
      return Make<int64_t>(DataType::kInt8, scalar.int8());
    case v1::Scalar::kInt32:
      return Make<int64_t>(DataType::kInt32, scalar.int32());
    case v1::Scalar::kInt64:
      return Make<int64_t>(DataType::kInt64, scalar.int64());
    case v1::Scalar::kBoolean:
      return Make<int64_t>(DataType::kBool, scalar.boolean() ? 1 : 0);
    case v1::Scalar::VALUE_NOT_SET:
      break;
  }
  return {};
}

}  // namespace

DataType TypeOf(const v1::Scalar& scalar) { return ElementOf(scalar).type; }

uint64_t CodeOf(const v1::Scalar& scalar, DataType type) {
  const auto [own_type, code] = ElementOf(scalar);
  if (type == own_type || type == DataType::kUnset) return code;
  return IsFloat(own_type) ? Make(type, Decode<double>(own_type, code)).code
                           : Make(type, Decode<int64_t>(own_type, code)).code;
}

}  // namespace kernelwire
