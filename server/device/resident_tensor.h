#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/data_type.h"
#include "kernels/common/matrices.h"
#include "server/device/memory_pool.h"

namespace kernelwire {

// A contiguous row-major tensor in the device's memory. Every call that uses one shares its
// ownership, so the memory is freed only after the last of them has finished.
struct ResidentTensor {
  // Disjoint parts, by the offset in bytes of their end.
  using Repacked = std::map<int64_t, Matrices>;

  std::string id;
  DataType type = DataType::kUnset;
  std::vector<int64_t> dims;
  int64_t elements = 0;
  Buffer buffer;
  mutable int64_t writes = 0;  // Use the two methods below, which are thread-safe.
  // The parts that lie transposed once all submitted jobs have run. The scheduler's lock guards it.
  mutable Repacked repacked;

  int64_t size_bytes() const { return BytesOf(type, elements); }
  // It goes up when a call or a transfer that may have written to the tensor ends.
  int64_t version() const { return std::atomic_ref(writes).load(); }
  void CountWrite() const { ++std::atomic_ref(writes); }
};

// The bytes of a resident tensor that a job uses.
struct ResidentView {
  std::span<std::byte> bytes() const {
    return {tensor->buffer.data() + offset_bytes, static_cast<size_t>(size_bytes)};
  }

  std::shared_ptr<const ResidentTensor> tensor;
  int64_t offset_bytes = 0;
  int64_t size_bytes = 0;
  bool is_written = false;
  // Set if they are these matrices, and the job reads each of them transposed.
  std::optional<Matrices> repacked;
};

}  // namespace kernelwire
