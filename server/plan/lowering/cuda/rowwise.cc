#include "server/plan/lowering/common/rowwise.h"

#include "kernels/cuda/rowwise/rowwise.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

absl::Status Run(const RowOp& op, const LaunchContext& launch_context) {
  return LaunchStatus(LaunchRows(op, launch_context.cuda_stream));
}

}  // namespace

Lowerings RowwiseLowerings() { return kRowwiseLowerings<Run>; }

}  // namespace kernelwire::cuda
