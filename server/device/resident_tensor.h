#pragma once

#include <atomic>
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
  mutable int64_t writes = 0;  // Use the two methods below, which are thread-safe.

  int64_t size_bytes() const { return BytesOf(type, elements); }
  // It goes up when a call or a transfer that may have written to the tensor ends.
  int64_t version() const { return std::atomic_ref(writes).load(); }
  void CountWrite() const { ++std::atomic_ref(writes); }
};

}  // namespace kernelwire
