#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "server/device/device_info.h"
#include "server/plan/step.h"

namespace kernelwire {

struct PlanOptions {
  bool fuse = true;
  std::vector<std::string> disabled_kernels;
};

// How one operation runs, and why.
struct Choice {
  std::vector<NodeId> nodes;
  std::string kernel;
  std::vector<std::string> notes;
};

// A plan's steps for one bucket of sizes. Immutable.
class Variant {
 public:
  int64_t workspace_bytes() const;
  std::span<const Choice> choices() const;

  absl::Status Enqueue(const Invocation& invocation) const;
};

// How a device runs every graph with one plan key. It holds no names and no addresses. Thread-safe.
//
// The graph that a method takes may be any with that key: it lends its names to error messages.
class Plan {
 public:
  static absl::StatusOr<std::shared_ptr<const Plan>> Compile(const Graph& graph,
                                                             const DeviceInfo& device,
                                                             const PlanOptions& options = {});

  // The variant for these sizes, if it is already planned. Never waits for planning.
  std::shared_ptr<const Variant> FindVariant(Sizes sizes) const;
  absl::StatusOr<std::shared_ptr<const Variant>> GetOrPlanVariant(const Graph& graph,
                                                                  Sizes sizes) const;

  // An estimate of the host memory that it holds.
  int64_t size_bytes() const;
};

}  // namespace kernelwire
