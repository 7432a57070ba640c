#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "graph/ir/graph.h"
#include "server/device/device_info.h"
#include "server/plan/ir/program.h"
#include "server/plan/lowering/lowering.h"
#include "server/plan/plan.h"

namespace kernelwire {

// What one variant is planned for.
struct Target {
  const DeviceInfo& device;
  Lowerings lowerings;
  std::span<const std::string> disabled_kernels;
  Sizes largest;  // By SymbolId.
};

// Fuses adjacent ops into matmuls, chooses a kernel for each instruction and lays out the
// workspace. The result depends only on `program` and `target`; `graph` gives errors their names.
absl::StatusOr<Variant::Parts> PlanVariant(const Graph& graph, Program program,
                                           const Target& target);

}  // namespace kernelwire
