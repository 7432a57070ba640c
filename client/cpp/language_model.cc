#include "client/cpp/language_model.h"

#include <memory>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "client/cpp/internal/call_order.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/remote_handle.h"
#include "graph/validate/fault.h"

namespace kernelwire::client {
namespace {

absl::StatusOr<v1::GenerateResponse> CallGenerate(Transport& transport,
                                                  const v1::GenerateRequest& request,
                                                  const LanguageModel::OnTokens& on_tokens,
                                                  const std::stop_token& stop) {
  v1::GenerateResponse whole;
  absl::Status late_failure;  // Hidden from the retries, since the caller cannot give tokens back.
  const auto attempt = [&](grpc::ClientContext& context) -> grpc::Status {
    const auto reader = transport.stub().Generate(&context, request);
    const std::stop_callback cancel(stop, [&context] { context.TryCancel(); });
    bool goes_on = true;
    for (v1::GenerateResponse message; reader->Read(&message);) {
      if (!goes_on) continue;
      whole.MergeFrom(message);
      goes_on = !on_tokens || on_tokens(message);
      if (!goes_on) context.TryCancel();
    }
    grpc::Status status = reader->Finish();
    if (!goes_on || stop.stop_requested() ||
        whole.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
      return grpc::Status::OK;
    }
    if (!status.ok() && whole.tokens().empty()) return status;
    late_failure = status.ok() ? absl::InternalError("the call ended before its sequence did")
                               : FromErrorProto(ErrorOf(status, context));
    return grpc::Status::OK;
  };
  ABSL_RETURN_IF_ERROR(
      transport.Run(request.has_model() ? Idempotence::kStateless : Idempotence::kReadOnly,
                    transport.options().call_timeout, attempt));
  ABSL_RETURN_IF_ERROR(late_failure);
  return whole;
}

}  // namespace

struct LanguageModel::Bound {
  RemoteHandle handle;
  Accesses weights;
};

absl::StatusOr<LanguageModel> LanguageModel::Bind(std::shared_ptr<Connection> connection,
                                                  v1::BindRequest request,
                                                  const Bindings& weights) {
  if (!weights.request_.dim_sizes().empty()) {
    return Refuse(Reason::kInvalidBinding, "dim_sizes",
                  "the server sets the sizes of a language model's dimensions");
  }
  *request.mutable_bindings() = weights.request_.bindings();
  const std::vector<std::string> tensor_ids = LeasedIds(request.bindings());
  const auto bind = [&](const std::string& lease_id) {
    request.set_lease_id(lease_id);
    return connection->transport().Call(&Stub::Bind, request, Idempotence::kNone);
  };
  const absl::StatusOr<v1::BindResponse> response = connection->lease().Create(bind);
  if (!response.ok()) return connection->lease().Explain(response.status(), tensor_ids);

  Accesses reads;
  for (const std::string& id : tensor_ids) reads.AddRead(id);
  LanguageModel model(connection, "", response->generation());
  model.bound_ = std::make_shared<const Bound>(
      RemoteHandle(std::move(connection), RemoteHandle::Kind::kBoundPlan, response->bound_plan_id(),
                   request.lease_id()),
      std::move(reads));
  return model;
}

absl::StatusOr<v1::GenerateResponse> LanguageModel::Generate(v1::GenerateRequest request,
                                                             const OnTokens& on_tokens,
                                                             const std::stop_token& stop) const {
  Transport& transport = connection_->transport();
  if (!bound_) {
    request.set_model(name_);
    return CallGenerate(transport, request, on_tokens, stop);
  }
  const std::string& id = bound_->handle.id();
  request.set_bound_plan_id(id);
  ABSL_RETURN_IF_ERROR(AwaitEarlierWork(bound_->weights, transport.options().call_timeout));
  absl::StatusOr<v1::GenerateResponse> response = CallGenerate(transport, request, on_tokens, stop);
  if (!response.ok()) return connection_->lease().Explain(response.status(), {&id, 1});
  return response;
}

}  // namespace kernelwire::client
