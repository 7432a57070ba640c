#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/common/data_fault.h"
#include "server/device/device.h"
#include "server/plan/plan.h"

namespace kernelwire {

// What the device does for one run of a plan, with every address settled. It refers to no call, so
// a CUDA graph of it can serve later ones. It owns none of the memory, nor the variant.
struct Launch {
  struct Copy {
    std::byte* device = nullptr;
    std::byte* pinned = nullptr;
    int64_t bytes = 0;
  };

  absl::Status Enqueue(Stream& stream) const;

  const Variant* variant = nullptr;
  std::vector<void*> tensors;  // By TensorId.
  std::vector<int64_t> sizes;
  std::byte* workspace = nullptr;
  DataFault* fault = nullptr;

  // In the order they happen. The variant runs after `zeroed`.
  Copy fetched;
  std::vector<Copy> more_inputs;
  std::vector<std::span<std::byte>> zeroed;
  std::vector<Copy> more_outputs;
  Copy delivered;
};

}  // namespace kernelwire
