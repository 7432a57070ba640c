#include "client/cpp/plan.h"

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "client/cpp/internal/call_order.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/seeds.h"
#include "graph/ir/operands.h"
#include "graph/validate/fault.h"

namespace kernelwire::client {
namespace {

// Repeats a request that names a graph by its id with the graph itself, if the server asks for it.
template <typename Request, typename Response>
absl::StatusOr<Response> CallWithGraph(Transport& transport,
                                       Transport::Method<Request, Response> method, Request request,
                                       Idempotence idempotence, const v1::Graph& graph) {
  absl::StatusOr<Response> response = transport.Call(method, request, idempotence);
  if (!request.has_graph_id() || !HasReason(response.status(), Reason::kGraphNotFound)) {
    return response;
  }
  *request.mutable_graph() = graph;
  return transport.Call(method, request, idempotence);
}

std::set<TensorKey> WrittenTensors(const v1::Graph& graph, const v1::CompileResponse& compiled) {
  std::set<TensorKey> written;
  for (const v1::Node& node : graph.nodes()) {
    for (const Operand& operand : OperandsOf(node)) {
      if (operand.role == v1::OPERAND_ROLE_UPDATED) written.insert(operand.tensor);
    }
  }
  for (const v1::Tensor& input : compiled.inputs()) {
    // Without its graph, nothing says which inputs a saved model updates.
    if (graph.nodes().empty() || written.contains(input.uid())) {
      written.insert({input.uid(), input.name()});
    }
  }
  for (const v1::Tensor& output : compiled.outputs()) written.insert({output.uid(), output.name()});
  return written;
}

}  // namespace

absl::StatusOr<Plan> Plan::Compile(std::shared_ptr<Connection> connection,
                                   v1::CompileRequest request) {
  if (request.has_graph()) AddMissingSeeds(*request.mutable_graph());
  ABSL_ASSIGN_OR_RETURN(
      v1::CompileResponse compiled,
      connection->transport().Call(&Stub::Compile, request, Idempotence::kStateless));
  std::set<TensorKey> written = WrittenTensors(request.graph(), compiled);
  return Plan(std::make_shared<const Source>(std::move(connection), std::move(request),
                                             std::move(compiled), std::move(written)));
}

absl::StatusOr<Result> Plan::Execute(Bindings bindings) const {
  Connection& connection = *source_->connection;
  v1::ExecuteRequest request = NewRequest(std::move(bindings));
  ABSL_RETURN_IF_ERROR(AwaitEarlierWork(AccessesOf(request.bindings()),
                                        connection.transport().options().call_timeout));
  const std::vector<std::string> leased_ids = LeasedIds(request);
  const absl::StatusOr<v1::ExecuteResponse> response = CallWithGraph(
      connection.transport(), &Stub::Execute, std::move(request),
      leased_ids.empty() ? Idempotence::kStateless : Idempotence::kNone, source_->request.graph());
  if (!response.ok()) return connection.lease().Explain(response.status(), leased_ids);
  return Result::FromProto(*response);
}

absl::StatusOr<Plan> Plan::Bind(const Bindings& resident) const {
  if (!source_->request.has_graph()) {
    return Refuse(Reason::kInvalidBinding, "model",
                  "a saved model cannot be bound: give resident tensors in each call");
  }
  if (!resident.request_.dim_sizes().empty()) {
    return Refuse(Reason::kInvalidBinding, "dim_sizes",
                  "Bind fixes resident tensors only: set sizes in each call");
  }
  v1::BindRequest request;
  request.set_graph_id(graph_id());
  if (bound_) *request.mutable_bindings() = bound_->bindings;
  request.mutable_bindings()->MergeFrom(resident.request_.bindings());

  Connection& connection = *source_->connection;
  const auto bind = [&](const std::string& lease_id) {
    request.set_lease_id(lease_id);
    return CallWithGraph(connection.transport(), &Stub::Bind, request, Idempotence::kNone,
                         source_->request.graph());
  };
  const absl::StatusOr<v1::BindResponse> response = connection.lease().Create(bind);
  if (!response.ok()) {
    return connection.lease().Explain(response.status(), LeasedIds(request.bindings()));
  }

  Plan plan(source_);
  auto accesses = std::make_shared<const Accesses>(plan.AccessesOf(request.bindings()));
  plan.bound_ = std::make_shared<const Bound>(
      RemoteHandle(source_->connection, RemoteHandle::Kind::kBoundPlan, response->bound_plan_id(),
                   request.lease_id()),
      std::move(*request.mutable_bindings()), std::move(accesses));
  return plan;
}

v1::ExecuteRequest Plan::NewRequest(Bindings bindings) const {
  v1::ExecuteRequest request = std::move(bindings.request_);
  if (bound_) {
    request.set_bound_plan_id(bound_->handle.id());
  } else if (source_->request.has_graph()) {
    request.set_graph_id(graph_id());
  } else {
    request.set_model(source_->request.model());
  }
  return request;
}

Accesses Plan::AccessesOf(const google::protobuf::RepeatedPtrField<v1::Binding>& bindings) const {
  Accesses accesses(bound_ ? bound_->accesses : nullptr);
  for (const v1::Binding& binding : bindings) {
    if (!binding.has_resident()) continue;
    const TensorKey key = binding.has_name() ? TensorKey(binding.name()) : TensorKey(binding.uid());
    const std::string& id = binding.resident().tensor_id();
    source_->written.contains(key) ? accesses.AddWrite(id) : accesses.AddRead(id);
  }
  return accesses;
}

}  // namespace kernelwire::client
