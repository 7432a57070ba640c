#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/device_info.h"
#include "server/engine/admission/limits.h"
#include "server/engine/plans/graph_registry.h"
#include "server/engine/plans/plan_cache.h"
#include "server/plan/bound_plan.h"
#include "server/plan/plan.h"

namespace kernelwire {

struct Compiled {
  NamedPlan named;
  bool cache_hit = true;
};

// Whether compiling it takes about as long as handing it to a worker and back.
bool IsTiny(const v1::Graph& graph);
bool IsTiny(const Graph& graph);
// Roughly, for taking turns at the compile threads.
Seconds CompileTime(const v1::Graph& graph);
Seconds CompileTime(const Graph& graph);

// Leads from graphs and their ids to plans. Tenants share neither, or a cache hit would tell one
// what another runs. Thread-safe.
class Compiler {
 public:
  Compiler(DeviceInfo device, PlanOptions options, const Limits& limits);

  // These three may take long, and may wait for another thread's compile.
  absl::StatusOr<v1::CompileResponse> Compile(std::string_view tenant,
                                              const v1::CompileRequest& request);
  // Makes the graph's id known to `tenant`.
  absl::StatusOr<Compiled> Compile(std::string_view tenant, const v1::Graph& proto);
  absl::StatusOr<Compiled> Compile(std::string_view tenant, std::shared_ptr<const Graph> graph);

  absl::StatusOr<std::shared_ptr<const Graph>> FindGraph(std::string_view tenant,
                                                         std::string_view id);
  // Null if it would have to be compiled.
  std::shared_ptr<const Plan> FindPlan(std::string_view tenant, const Graph& graph);

  // For a call that found its plan pinned, and so never asked the cache.
  void CountPinnedHit() { pinned_hits_.fetch_add(1, std::memory_order_relaxed); }
  PlanCache::Stats stats() const;

 private:
  const DeviceInfo device_;
  const PlanOptions options_;
  const GraphLimits graph_limits_;
  const int64_t max_outputs_;
  GraphRegistry graphs_;
  PlanCache plans_;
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
