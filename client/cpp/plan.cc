#include "client/cpp/plan.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/connection.h"

namespace kernelwire::client {
namespace {

// Repeats a request that names a graph by its id with the graph itself, if the server asks for it.
template <typename Request, typename Response>
absl::StatusOr<Response> CallWithGraph(Connection& connection,
                                       Connection::Method<Request, Response> method,
                                       Request request, const v1::Graph& graph) {
  absl::StatusOr<Response> response = connection.Call(method, request);
  if (!HasReason(response.status(), Reason::kGraphNotFound)) return response;
  *request.mutable_graph() = graph;
  return connection.Call(method, request);
}

}  // namespace

absl::StatusOr<Result> Plan::Execute(Bindings bindings) const {
  ABSL_ASSIGN_OR_RETURN(const v1::ExecuteResponse response,
                        CallWithGraph(*source_->connection, &Connection::Stub::Execute,
                                      NewRequest(std::move(bindings)), source_->graph));
  return Result::FromProto(response);
}

absl::StatusOr<Plan> Plan::Bind(const Bindings& resident) const {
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
    return CallWithGraph(connection, &Connection::Stub::Bind, request, source_->graph);
  };
  ABSL_ASSIGN_OR_RETURN(const v1::BindResponse response, connection.WithLease(bind));

  Plan plan(source_);
  plan.bound_ = std::make_shared<const Bound>(
      RemoteHandle(source_->connection, RemoteHandle::Kind::kBoundPlan, response.bound_plan_id()),
      std::move(*request.mutable_bindings()));
  return plan;
}

v1::ExecuteRequest Plan::NewRequest(Bindings bindings) const {
  v1::ExecuteRequest request = std::move(bindings.request_);
  if (bound_) {
    request.set_bound_plan_id(bound_->handle.id());
  } else {
    request.set_graph_id(graph_id());
  }
  return request;
}

}  // namespace kernelwire::client
