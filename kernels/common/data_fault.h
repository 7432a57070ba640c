#pragma once

#include <atomic>
#include <cstdint>

#include "base/portable.h"

namespace kernelwire {

// What an index that came from tensor data was meant to be.
enum class IndexKind : int32_t { kNone = 0, kIndex, kPosition, kPage, kLength, kOffset, kSampling };

// A call's status block: the first bad index that one of its kernels met. Zero means none.
struct DataFault {
  IndexKind kind = IndexKind::kNone;
  int32_t node = 0;
  int64_t value = 0;
  int64_t min = 0;  // What would have been right, both ends included.
  int64_t max = 0;
};

// How a kernel checks an index. On a bad one it skips the access and carries on.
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
