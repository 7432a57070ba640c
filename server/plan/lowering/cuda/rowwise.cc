#include "server/plan/lowering/common/rowwise.h"

#include "kernels/cuda/rowwise/rowwise.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

absl::Status Run(const RowOp& op, const Stream& stream) {
  return LaunchStatus(LaunchRows(op, stream.cuda_stream));
}

}  // namespace

Lowerings RowwiseLowerings() { return kRowwiseLowerings<Run>; }

}  // namespace kernelwire::cuda
