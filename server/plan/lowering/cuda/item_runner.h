#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/for_each.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/step.h"

namespace kernelwire::cuda {

// See item_lowering.h.
struct ItemRunner {
  static constexpr int kMaxWordBytes = cuda::kMaxWordBytes;

  template <typename Work>
  static absl::Status Run(const Work& work, const StepContext& context) {
    return LaunchStatus(ForEach(work, context.launch_context().cuda_stream));
  }
};

}  // namespace kernelwire::cuda
