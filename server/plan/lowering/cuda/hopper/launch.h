#pragma once

#include <cstdint>

#include "kernels/cuda/hopper/launch.h"
#include "server/device/device_info.h"
#include "server/plan/step.h"

namespace kernelwire::cuda {

// What a step keeps of the device, to say in each call where its Hopper kernel runs.
class HopperLaunch {
 public:
  explicit HopperLaunch(const DeviceInfo& device)
      : multiprocessors_(device.processors), l2_bytes_(device.l2_bytes) {}

  hopper::Launch In(const StepContext& context) const {
    return {.stream = context.launch_context().cuda_stream,
            .counters = context.launch_context().counters,
            .multiprocessors = multiprocessors_,
            .l2_bytes = l2_bytes_,
            .dependent = context.AnnounceLaunch()};
  }

 private:
  int multiprocessors_;
  int64_t l2_bytes_;
};

}  // namespace kernelwire::cuda
