#pragma once

#include <atomic>
#include <cstdint>

#include "base/portable.h"

namespace kernelwire {

// The role of an index that came from tensor data, for the error message.
enum class IndexKind : int32_t { kNone = 0, kIndex, kPosition, kPage, kLength, kOffset, kSampling };

// The first out-of-range index that one of a call's kernels met. All zeros means none.
struct DataFault {
  IndexKind kind = IndexKind::kNone;
  int32_t node = 0;
  int64_t value = 0;
  int64_t min = 0;  // The valid range, both ends included.
  int64_t max = 0;
};

// Bounds-checks indices inside a kernel. After a bad one, the kernel skips the access and carries
// on.
struct FaultSink {
  DataFault* fault = nullptr;  // In the device's memory.
  int32_t node = 0;

  // Whether min <= value <= max. Records the fault if not, unless there already is one.
  KW_HOST_DEVICE bool Check(IndexKind kind, int64_t value, int64_t min, int64_t max) const {
    if (value >= min && value <= max) return true;
    if (Claim(kind)) {
      fault->node = node;
      fault->value = value;
      fault->min = min;
      fault->max = max;
    }
    return false;
  }

 private:
  KW_HOST_DEVICE bool Claim(IndexKind kind) const {
#ifdef __CUDA_ARCH__
    return atomicCAS(reinterpret_cast<int*>(&fault->kind), 0, static_cast<int>(kind)) == 0;
#else
    IndexKind none = IndexKind::kNone;
    return std::atomic_ref(fault->kind).compare_exchange_strong(none, kind);
#endif
  }
};

}  // namespace kernelwire
