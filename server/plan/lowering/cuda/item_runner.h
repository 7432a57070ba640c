#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/for_each.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/step.h"

namespace kernelwire::cuda {

// For a step that is certain to launch a kernel.
inline LaunchSite LaunchSiteIn(const StepContext& context) {
  return {context.launch_context().cuda_stream, context.AnnounceLaunch()};
}

// The same, right after a kernel that did not announce itself, such as cuBLASLt's.
inline LaunchSite SecondLaunchSiteIn(const StepContext& context) {
  context.AnnounceLaunch();
  return LaunchSiteIn(context);
}

// See item_lowering.h.
struct ItemRunner {
  static constexpr int kMaxWordBytes = cuda::kMaxWordBytes;

  template <typename Work>
  static absl::Status Run(const Work& work, const StepContext& context) {
    if (work.items() == 0) return absl::OkStatus();
    return LaunchStatus(ForEach(work, LaunchSiteIn(context)));
  }
};

}  // namespace kernelwire::cuda
