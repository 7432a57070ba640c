#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cpu/workers.h"
#include "server/plan/step.h"

namespace kernelwire::cpu {

// See item_lowering.h.
struct ItemRunner {
  static constexpr int kMaxWordBytes = 256;

  template <typename Work>
  static absl::Status Run(const Work& work, const StepContext& context) {
    constexpr int64_t kTaskItems = 4096;
    context.launch_context().workers->ParallelFor(work.items(), kTaskItems,
                                                  [&](int64_t begin, int64_t end) {
                                                    for (int64_t item = begin; item < end; ++item)
                                                      work(item);
                                                  });
    return absl::OkStatus();
  }
};

}  // namespace kernelwire::cpu
