#include "server/engine/plans/plan_store.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/ir/fresh_seed.h"
#include "graph/ir/sizes.h"
#include "graph/validate/fault.h"
#include "server/device/trace_range.h"
#include "server/plan/explain.h"

namespace kernelwire {
namespace {

constexpr int kMaxTinyNodes = 4;
constexpr int kMaxTinyTensors = 24;
constexpr size_t kMaxTinyBytes = 4096;
constexpr Seconds kTimePerPart{10e-6};  // For a node or a tensor.
constexpr Seconds kTimePerByte{10e-9};

// The first graph in a process pays for setting up Protobuf's reflection and SHA-256, which takes
// many times as long as a small compile.
void WarmUp() {
  v1::Graph proto;
  proto.set_io_data_type(v1::DATA_TYPE_FLOAT32);
  proto.set_compute_data_type(v1::DATA_TYPE_FLOAT32);
  for (const int64_t uid : {0, 1}) {
    v1::Tensor& tensor = *proto.add_tensors();
    tensor.set_uid(uid);
    tensor.add_dims(1);
  }
  v1::Pointwise& negate = *proto.add_nodes()->mutable_pointwise();
  negate.set_mode(v1::POINTWISE_MODE_NEG);
  negate.add_inputs(0);
  negate.set_output(1);
  CHECK_OK(Graph::Create(proto).status());
}

// All plan keys have one length, so no two pairs give the same text.
std::string CacheKey(std::string_view tenant, const Graph& graph) {
  return absl::StrCat(graph.plan_key(), tenant);
}

}  // namespace

bool IsTiny(const v1::Graph& graph) {
  return graph.nodes_size() <= kMaxTinyNodes && graph.tensors_size() <= kMaxTinyTensors &&
         graph.ByteSizeLong() <= kMaxTinyBytes;
}

bool IsTiny(const Graph& graph) {
  return graph.nodes().size() <= kMaxTinyNodes && graph.tensors().size() <= kMaxTinyTensors;
}

Seconds CompileTime(const v1::Graph& graph) {
  return kTimePerPart * (int64_t{graph.nodes_size()} + graph.tensors_size()) +
         kTimePerByte * graph.ByteSizeLong();
}

Seconds CompileTime(const Graph& graph) {
  return kTimePerPart * (graph.nodes().size() + graph.tensors().size());
}

absl::Status SetSizes(const google::protobuf::Map<std::string, int64_t>& dim_sizes,
                      SizeSolver& solver) {
  for (const auto& [name, size] : dim_sizes) {
    ABSL_RETURN_IF_ERROR(solver.SetSize(name, size, absl::StrCat("dim_sizes[", Quoted(name), "]")));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::CompileResponse> DescribePlan(const NamedPlan& named,
                                                 std::span<const TensorId> inputs,
                                                 SizeSolver solver,
                                                 const v1::CompileRequest& request) {
  const Graph& graph = *named.graph;
  ABSL_RETURN_IF_ERROR(SetSizes(request.dim_sizes(), solver));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, solver.Solve(/*default_to_maxima=*/true));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Variant> variant,
                        named.plan->GetOrPlanVariant(graph, sizes));

  v1::CompileResponse response;
  for (const TensorId input : inputs) {
    if (!IsFreshSeed(graph, input)) *response.add_inputs() = graph.descriptor(input);
  }
  for (const TensorId output : graph.outputs()) *response.add_outputs() = graph.descriptor(output);
  *response.mutable_explanation() = Explain(graph, *variant);
  return response;
}

PlanStore::PlanStore(DeviceInfo device, PlanOptions options, const Limits& limits)
    : device_(std::move(device)),
      options_(std::move(options)),
      graph_limits_{.max_nodes = limits.max_nodes, .max_tensors = limits.max_tensors},
      max_outputs_(limits.max_outputs),
      graphs_(limits.max_graphs, limits.plan_cache_bytes),
      plans_({.max_plans = limits.plan_cache_entries, .max_bytes = limits.plan_cache_bytes}),
      pinned_bytes_("bytes in pinned plans", limits, &Limits::max_bound_plan_bytes) {
  WarmUp();
}

absl::StatusOr<v1::CompileResponse> PlanStore::Describe(std::string_view tenant,
                                                        const v1::CompileRequest& request) {
  if (!request.has_graph()) return Refuse(Reason::kAttributeNotSet, "graph", "graph is not set");
  ABSL_ASSIGN_OR_RETURN(const Compiled compiled, Compile(tenant, request.graph()));
  const Graph& graph = *compiled.named.graph;
  ABSL_ASSIGN_OR_RETURN(v1::CompileResponse response,
                        DescribePlan(compiled.named, graph.inputs(), SizeSolver(graph), request));
  response.set_graph_id(graph.id());
  response.set_cache_hit(compiled.cache_hit);
  return response;
}

absl::StatusOr<Compiled> PlanStore::Compile(std::string_view tenant,
                                            const v1::BindRequest& request) {
  if (request.has_graph()) return Compile(tenant, request.graph());
  if (!request.has_graph_id()) {
    return Refuse(Reason::kAttributeNotSet, "plan", "the request needs a graph or a graph_id");
  }
  ABSL_ASSIGN_OR_RETURN(auto graph, FindGraph(tenant, request.graph_id()));
  return Compile(tenant, std::move(graph));
}

absl::StatusOr<Compiled> PlanStore::Compile(std::string_view tenant, const v1::Graph& proto) {
  ABSL_ASSIGN_OR_RETURN(Graph graph, Graph::Create(proto, graph_limits_));
  if (std::ssize(graph.outputs()) > max_outputs_) {
    return RefuseAtLimit(Reason::kLimitExceeded,
                         absl::StrCat("the graph has ", graph.outputs().size(), " outputs"),
                         "max_outputs", max_outputs_);
  }
  ABSL_ASSIGN_OR_RETURN(Compiled compiled,
                        Compile(tenant, std::make_shared<Graph>(std::move(graph))));
  graphs_.Add(tenant, compiled.named.graph);
  return compiled;
}

absl::StatusOr<Compiled> PlanStore::Compile(std::string_view tenant,
                                            std::shared_ptr<const Graph> graph) {
  bool cache_hit = true;
  const auto compile = [&] {
    const TraceRange trace("kernelwire compile");
    cache_hit = false;
    return Plan::Compile(*graph, device_, options_);
  };
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Plan> plan,
                        plans_.GetOrCompile(CacheKey(tenant, *graph), compile));
  return Compiled{.named = {std::move(graph), std::move(plan)}, .cache_hit = cache_hit};
}

absl::StatusOr<std::shared_ptr<const Graph>> PlanStore::FindGraph(std::string_view tenant,
                                                                  std::string_view id) {
  if (std::shared_ptr<const Graph> graph = graphs_.Find(tenant, id)) return graph;
  return Refuse(Reason::kGraphNotFound, "graph_id",
                "graph_id is unknown or was forgotten; repeat the call with the graph itself");
}

absl::StatusOr<std::optional<Compiled>> PlanStore::Find(std::string_view tenant,
                                                        const v1::ExecuteRequest& request,
                                                        PinnedPlans* pins, bool may_compile) {
  Compiled compiled;
  NamedPlan& named = compiled.named;
  if (request.has_graph()) {
    if (!may_compile && !IsTiny(request.graph())) return std::nullopt;
    ABSL_ASSIGN_OR_RETURN(compiled, Compile(tenant, request.graph()));
  } else if (!request.has_graph_id()) {
    return Refuse(Reason::kAttributeNotSet, "plan",
                  "the call needs a graph, a graph_id, a bound_plan_id or a model");
  } else if (const NamedPlan* pinned = pins ? pins->Find(request.graph_id()) : nullptr) {
    pinned_hits_.fetch_add(1, std::memory_order_relaxed);
    return Compiled{.named = *pinned};
  } else {
    ABSL_ASSIGN_OR_RETURN(named.graph, FindGraph(tenant, request.graph_id()));
    named.plan = plans_.Find(CacheKey(tenant, *named.graph));
    if (named.plan == nullptr) {
      if (!may_compile && !IsTiny(*named.graph)) return std::nullopt;
      ABSL_ASSIGN_OR_RETURN(compiled, Compile(tenant, named.graph));
    }
  }
  if (pins != nullptr) pins->Pin(named, pinned_bytes_, tenant);
  return compiled;
}

Compiled PlanStore::Reuse(std::shared_ptr<const BoundPlan> bound) {
  pinned_hits_.fetch_add(1, std::memory_order_relaxed);
  return {.named = bound->named(), .bound = std::move(bound)};
}

PlanCache::Stats PlanStore::stats() const {
  PlanCache::Stats stats = plans_.stats();
  stats.hits += pinned_hits_.load(std::memory_order_relaxed);
  return stats;
}

}  // namespace kernelwire
