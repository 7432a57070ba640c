#include "server/plan/lowering/common/rowwise.h"

#include "kernels/cpu/rowwise/rowwise.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {
namespace {

absl::Status Run(const RowOp& op, const StepContext& context) {
  RunRows(op, *context.launch_context().workers);
  return absl::OkStatus();
}

}  // namespace

Lowerings RowwiseLowerings() { return kRowwiseLowerings<Run>; }

}  // namespace kernelwire::cpu
