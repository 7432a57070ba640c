#include "server/engine/execution/launch.h"

#include "absl/status/status_macros.h"

namespace kernelwire {

absl::Status Launch::Enqueue(Stream& stream) const {
  ABSL_RETURN_IF_ERROR(stream.Fetch(fetched.device, fetched.pinned, fetched.bytes));
  for (const Copy& copy : more_inputs) {
    ABSL_RETURN_IF_ERROR(stream.CopyToDevice(copy.device, copy.pinned, copy.bytes));
  }
  for (const std::span<std::byte> range : zeroed) {
    ABSL_RETURN_IF_ERROR(stream.Zero(range.data(), std::ssize(range)));
  }

  Invocation invocation{.tensors = tensors,
                        .sizes = sizes,
                        .workspace = workspace,
                        .launch_context = stream.launch_context()};
  invocation.launch_context.fault = fault;
  ABSL_RETURN_IF_ERROR(variant->Enqueue(invocation));
  variant->set_has_run();

  for (const Copy& copy : more_outputs) {
    ABSL_RETURN_IF_ERROR(stream.CopyToHost(copy.pinned, copy.device, copy.bytes));
  }
  return stream.Deliver(delivered.pinned, delivered.device, delivered.bytes);
}

}  // namespace kernelwire
