#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/device_info.h"
#include "server/engine/admission/limits.h"
#include "server/engine/plans/graph_registry.h"
#include "server/engine/plans/pinned_plans.h"
#include "server/engine/plans/plan_cache.h"
#include "server/plan/bound_plan.h"
#include "server/plan/plan.h"

namespace kernelwire {

// A plan as one request found it.
struct Compiled {
  NamedPlan named;
  std::shared_ptr<const BoundPlan> bound;  // Null unless resident tensors are fixed to it.
  bool cache_hit = true;
};

// Whether compiling it takes about as long as handing it to a worker and back.
bool IsTiny(const v1::Graph& graph);
bool IsTiny(const Graph& graph);
// Roughly, for fair queueing at the compile threads.
Seconds CompileTime(const v1::Graph& graph);
Seconds CompileTime(const Graph& graph);

// Compiles graphs, and caches the graphs by id and their plans by plan key. Tenants share neither
// cache's entries, or a hit would tell one what another runs. Thread-safe.
class PlanStore {
 public:
  PlanStore(DeviceInfo device, PlanOptions options, const Limits& limits);

  // These three may take long, and may wait for another thread's compile. They make the graph's id
  // known to `tenant`.
  absl::StatusOr<Compiled> Compile(std::string_view tenant, const v1::Graph& proto);
  absl::StatusOr<Compiled> Compile(std::string_view tenant, const v1::BindRequest& request);
  absl::StatusOr<v1::CompileResponse> Describe(std::string_view tenant,
                                               const v1::CompileRequest& request);

  // The plan for a request's graph or graph_id, which it also pins unless `pins` is null. Without
  // `may_compile` it is quick, and gives nothing where a graph that is not tiny needs compiling.
  absl::StatusOr<std::optional<Compiled>> Find(std::string_view tenant,
                                               const v1::ExecuteRequest& request, PinnedPlans* pins,
                                               bool may_compile);
  // For a call to a bound plan or a model, which needs no cache and counts as a hit.
  Compiled Reuse(std::shared_ptr<const BoundPlan> bound);

  // The CompileTime of a request's graph or graph_id.
  template <typename Request>
  Seconds CompileTimeFor(std::string_view tenant, const Request& request) {
    const auto known = request.has_graph_id() ? graphs_.Find(tenant, request.graph_id()) : nullptr;
    return known ? CompileTime(*known) : CompileTime(request.graph());
  }
  PlanCache::Stats stats() const;

 private:
  absl::StatusOr<Compiled> Compile(std::string_view tenant, std::shared_ptr<const Graph> graph);
  absl::StatusOr<std::shared_ptr<const Graph>> FindGraph(std::string_view tenant,
                                                         std::string_view id);

  const DeviceInfo device_;
  const PlanOptions options_;
  const GraphLimits graph_limits_;
  const int64_t max_outputs_;
  GraphRegistry graphs_;
  PlanCache plans_;
  Quota pinned_bytes_;
  std::atomic<int64_t> pinned_hits_ = 0;
};

// The tensors and the explanation of a CompileResponse. `solver` has the sizes that are fixed.
absl::StatusOr<v1::CompileResponse> DescribePlan(const NamedPlan& named,
                                                 std::span<const TensorId> inputs,
                                                 SizeSolver solver,
                                                 const v1::CompileRequest& request);

// Tells `solver` the `dim_sizes` of a request.
absl::Status SetSizes(const google::protobuf::Map<std::string, int64_t>& dim_sizes,
                      SizeSolver& solver);

}  // namespace kernelwire
