#pragma once

#include <cstdint>

#include "base/data_type.h"
#include "kernelwire/v1/tensor.pb.h"

namespace kernelwire {

// Unset if it holds no number.
DataType TypeOf(const v1::Scalar& scalar);

// The bits of one element of `type` that holds the scalar, converted as a cast does.
uint64_t CodeOf(const v1::Scalar& scalar, DataType type);

}  // namespace kernelwire
