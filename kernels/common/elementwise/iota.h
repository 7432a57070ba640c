#pragma once

#include <cstdint>

#include "kernels/common/sub_byte.h"
#include "kernels/common/tensor_ref.h"

namespace kernelwire {

// Fills a vector with its indices. An item is a group of elements.
struct Iota {
  int64_t items() const { return CeilDiv(output.dim(0), GroupElements(output.type)); }

  KW_HOST_DEVICE void operator()(int64_t group) const {
    WriteGroup(output.data, output.type, output.dim(0), group, [&](int64_t index) {
      StoreElement(output.data, output.type, index * output.stride(0), index);
    });
  }

  TensorRef output;
};

}  // namespace kernelwire
