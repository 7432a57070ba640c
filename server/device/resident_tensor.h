#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/data_type.h"
#include "server/device/memory_pool.h"

namespace kernelwire {

// A contiguous row-major tensor in the device's memory. Every call that uses one shares its
// ownership, so the memory is freed only after the last of them has finished.
struct ResidentTensor {
  std::string id;
  DataType type = DataType::kUnset;
  std::vector<int64_t> dims;
  int64_t elements = 0;
  Buffer buffer;

  int64_t size_bytes() const { return BytesOf(type, elements); }
};

}  // namespace kernelwire
