#include "server/plan/lowering/common/rowwise.h"

#include "kernels/cuda/rowwise/rowwise.h"
#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

absl::Status Run(const RowOp& op, const StepContext& context) {
  return LaunchStatus(LaunchRows(op, LaunchSiteIn(context)));
}

}  // namespace

Lowerings RowwiseLowerings() { return kRowwiseLowerings<Run>; }

}  // namespace kernelwire::cuda
