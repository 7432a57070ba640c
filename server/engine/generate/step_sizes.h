#pragma once

// A new size of step costs planning, loading kernels or capturing a CUDA graph, during which the
// GPU may idle. So steps on a GPU come in few sizes, and a model runs each once as it loads.

#include <cstdint>
#include <vector>

#include "server/device/device_info.h"
#include "server/engine/generate/contract.h"
#include "server/engine/generate/sequence.h"

namespace kernelwire {

struct StepSizes {
  static StepSizes Of(const ModelStep& step, const Contract& contract, DeviceKind device);

  int64_t rows = 0;  // The step's, and then its padding.
  // For Call::least_planned_sizes. Steps with about as many tokens share one of the plan's
  // variants, however they divide them among sequences and however long those are.
  std::vector<int64_t> least_planned;
};

// A step for each of those variants. They touch no page but `spare_page`.
std::vector<ModelStep> WarmUpSteps(const Contract& contract, PageId spare_page);

}  // namespace kernelwire
