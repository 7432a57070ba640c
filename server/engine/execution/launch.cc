#include "server/engine/execution/launch.h"

#include "absl/status/status_macros.h"

namespace kernelwire {

absl::Status Launch::Enqueue(Lane& lane) const {
  ABSL_RETURN_IF_ERROR(lane.Fetch(fetched.device, fetched.pinned, fetched.bytes));
  for (const Copy& copy : more_inputs) {
    ABSL_RETURN_IF_ERROR(lane.CopyToDevice(copy.device, copy.pinned, copy.bytes));
  }
  for (const std::span<std::byte> range : zeroed) {
    ABSL_RETURN_IF_ERROR(lane.Zero(range.data(), std::ssize(range)));
  }

  Invocation invocation{
      .tensors = tensors, .sizes = sizes, .workspace = workspace, .stream = lane.stream()};
  invocation.stream.fault = fault;
  ABSL_RETURN_IF_ERROR(variant->Enqueue(invocation));
  variant->set_has_run();

  for (const Copy& copy : more_outputs) {
    ABSL_RETURN_IF_ERROR(lane.CopyToHost(copy.pinned, copy.device, copy.bytes));
  }
  return lane.Deliver(delivered.pinned, delivered.device, delivered.bytes);
}

}  // namespace kernelwire
