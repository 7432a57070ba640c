#include "tests/fuzz/trial.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "graph/ir/graph.h"
#include "graph/validate/fault.h"
#include "tests/fuzz/hostile_call.h"
#include "tests/fuzz/message_mutator.h"

namespace kernelwire::fuzz {
namespace {

// A CUDA graph is captured only for a call that comes again, and replayed after that.
constexpr int kRepeats = 3;

absl::Status UploadTensors(Service& service, const std::string& lease_id, HostileCall& call,
                           Random& random) {
  auto upload = call.uploads.begin();
  for (v1::Binding& binding : *call.request.mutable_bindings()) {
    if (!binding.has_resident()) continue;
    upload->mutable_create()->set_lease_id(lease_id);
    if (random.OneIn(50)) MutateField(*upload, random);
    ABSL_ASSIGN_OR_RETURN(const v1::UploadResponse response, service.Call(*upload++));
    binding.mutable_resident()->set_tensor_id(response.tensor().tensor_id());
  }
  return absl::OkStatus();
}

void MutateRequest(v1::ExecuteRequest& request, Random& random) {
  // A map's order differs from run to run, so it is kept out of the mutator's choices.
  const auto sizes = std::exchange(*request.mutable_dim_sizes(), {});
  for (int64_t left = 1 + random.Below(2); left > 0; --left) MutateField(request, random);
  if (random.OneIn(2)) request.mutable_dim_sizes()->insert(sizes.begin(), sizes.end());
}

// Moves the resident bindings from the request to a bound plan.
absl::Status BindResidents(Service& service, const std::string& lease_id,
                           v1::ExecuteRequest& request) {
  v1::BindRequest bind;
  bind.set_lease_id(lease_id);
  bind.set_graph_id(request.graph_id());
  for (const v1::Binding& binding : std::exchange(*request.mutable_bindings(), {})) {
    *(binding.has_resident() ? bind.add_bindings() : request.add_bindings()) = binding;
  }
  ABSL_ASSIGN_OR_RETURN(const v1::BindResponse response, service.Call(bind));
  request.set_bound_plan_id(response.bound_plan_id());
  return absl::OkStatus();
}

std::string BytesOfOutputs(const v1::ExecuteResponse& response) {
  std::string bytes;
  for (const auto& output : response.outputs()) bytes += output.SerializeAsString();
  return bytes;
}

absl::Status Execute(Service& service, const Graph& graph, const std::string& lease_id,
                     HostileCall call, Random& random) {
  ABSL_RETURN_IF_ERROR(UploadTensors(service, lease_id, call, random));
  if (random.OneIn(6)) MutateRequest(call.request, random);
  if (random.OneIn(3)) ABSL_RETURN_IF_ERROR(BindResidents(service, lease_id, call.request));
  ABSL_ASSIGN_OR_RETURN(const v1::ExecuteResponse first, service.Call(call.request));

  const bool has_state = std::ranges::any_of(graph.tensors(), &TensorInfo::is_updated);
  for (int left = random.OneIn(4) ? kRepeats : 0; left > 0; --left) {
    ABSL_ASSIGN_OR_RETURN(const v1::ExecuteResponse again, service.Call(call.request));
    if (has_state || BytesOfOutputs(again) == BytesOfOutputs(first)) continue;
    return absl::InternalError("the same call gave other bytes");
  }
  return absl::OkStatus();
}

// Records how far it got in `outcome`.
absl::Status CompileAndExecute(Service& service, const v1::Graph& proto, Random& random,
                               Outcome& outcome) {
  const absl::StatusOr<Graph> graph = Graph::Create(proto);
  std::optional<HostileCall> call = graph.ok() ? MakeHostileCall(*graph, random) : std::nullopt;
  v1::CompileRequest compile;
  *compile.mutable_graph() = proto;
  if (call) *compile.mutable_dim_sizes() = call->request.dim_sizes();
  ABSL_ASSIGN_OR_RETURN(const v1::CompileResponse compiled, service.Call(compile));
  if (!graph.ok()) return absl::InternalError("an invalid graph was compiled");
  outcome.name = call ? "OK" : "COMPILED";
  if (!call) return absl::OkStatus();

  call->request.set_graph_id(compiled.graph_id());
  ABSL_ASSIGN_OR_RETURN(const auto lease, service.Call(v1::OpenLeaseRequest()));
  absl::Status status = Execute(service, *graph, lease.lease_id(), *std::move(call), random);
  if (status.ok() || RunBegan(status)) {
    for (const auto& step : compiled.explanation().steps())
      outcome.kernels.push_back(step.kernel());
  }
  v1::CloseLeaseRequest close;
  close.set_lease_id(lease.lease_id());
  ABSL_RETURN_IF_ERROR(service.Call(close).status());
  return status;
}

}  // namespace

absl::StatusOr<Outcome> RunTrial(Service& service, const v1::Graph& graph, Random& random) {
  Outcome outcome;
  absl::Status status = CompileAndExecute(service, graph, random, outcome);
  if (status.ok()) return outcome;
  const std::vector<Fault> faults = FaultsOf(status);
  if (faults.empty() || absl::IsUnavailable(status)) return status;
  outcome.name = NameOf(faults.front().reason);
  return outcome;
}

}  // namespace kernelwire::fuzz
