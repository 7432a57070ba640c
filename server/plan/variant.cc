#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/status/status_macros.h"
#include "kernels/cpu/workers.h"
#include "server/plan/plan.h"

namespace kernelwire {

int64_t Variant::size_bytes() const {
  constexpr size_t kTypicalStepBytes = 512;
  size_t bytes = sizeof(Variant) + parts_.values.size() * (sizeof(Value) + sizeof(Placement)) +
                 parts_.steps.size() * kTypicalStepBytes;
  for (const Choice& choice : parts_.choices) {
    bytes += sizeof(Choice);
    for (const std::string& note : choice.notes) bytes += sizeof(std::string) + note.size();
  }
  return static_cast<int64_t>(bytes);
}

absl::Status Variant::Enqueue(const Invocation& invocation) const {
  const auto is_zero = [&](const Dim& volume) { return volume.Evaluate(invocation.sizes) == 0; };
  const cpu::Workers* workers = invocation.launch_context.workers;
  bool has_launched = false;
  for (const auto& [step, node, volumes] : parts_.steps) {
    if (std::ranges::any_of(volumes, is_zero)) continue;
    ABSL_RETURN_IF_ERROR(step->Enqueue(
        StepContext(invocation, parts_.values, parts_.placements, node, has_launched)));
    if (workers != nullptr && workers->stopped())
      return absl::CancelledError("the run was stopped");
  }
  return absl::OkStatus();
}

}  // namespace kernelwire
