#include "client/cpp/client.h"

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/fork.h"
#include "client/cpp/internal/transfers.h"
#include "graph/ir/data_type.h"
#include "graph/validate/fault.h"

namespace kernelwire::client {
namespace {

v1::AllocateRequest NewTensor(const std::string& lease_id, DataType type,
                              const std::vector<int64_t>& dims) {
  v1::AllocateRequest request;
  request.set_lease_id(lease_id);
  request.set_data_type(ToProto(type));
  request.mutable_dims()->Assign(dims.begin(), dims.end());
  return request;
}

template <typename Request>
Request Naming(std::string_view model) {
  Request request;
  request.set_model(model);
  return request;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Endpoint endpoint, Endpoint::Create(address, options));
  auto connection = MakeForkSafe<Connection>(std::move(endpoint), options);
  Transport& transport = connection->transport();
  const auto info =
      transport.Call(&Stub::GetServerInfo, {}, Idempotence::kStateless, options.connect_timeout);
  if (info.ok()) {
    const auto limit = info->limits().find("max_message_bytes");
    if (limit != info->limits().end()) transport.set_max_message_bytes(limit->second);
    return Client(std::move(connection));
  }
  const absl::Status& status = info.status();
  // The server has refused, or the TLS settings are wrong.
  if (!FaultsOf(status).empty() || absl::IsUnauthenticated(status)) return status;
  return absl::UnavailableError(absl::StrCat("no kernelwire server answers at ", address,
                                             options.tls ? " with TLS (" : " (", status.message(),
                                             ")"));
}

absl::StatusOr<Plan> Client::Compile(v1::Graph graph,
                                     const std::map<std::string, int64_t>& dim_sizes) const {
  v1::CompileRequest request;
  *request.mutable_graph() = std::move(graph);
  request.mutable_dim_sizes()->insert(dim_sizes.begin(), dim_sizes.end());
  return Plan::Compile(connection_, std::move(request));
}

absl::StatusOr<Plan> Client::GetModel(std::string_view name,
                                      const std::map<std::string, int64_t>& dim_sizes) const {
  v1::CompileRequest request;
  request.set_model(name);
  request.mutable_dim_sizes()->insert(dim_sizes.begin(), dim_sizes.end());
  return Plan::Compile(connection_, std::move(request));
}

absl::StatusOr<LanguageModel> Client::GetLanguageModel(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(
      const v1::GetModelResponse model,
      connection_->transport().Call(&Stub::GetModel, Naming<v1::GetModelRequest>(name),
                                    Idempotence::kStateless));
  if (!model.has_generation()) {
    return Refuse(Reason::kUnsupported, "model",
                  absl::StrCat(Quoted(name), " is no language model; call Execute"));
  }
  return LanguageModel(connection_, name, model.generation());
}

absl::StatusOr<LanguageModel> Client::BindLanguageModel(v1::Graph graph, v1::Generation roles,
                                                        const Bindings& weights) const {
  v1::BindRequest request;
  *request.mutable_graph() = std::move(graph);
  *request.mutable_generation() = std::move(roles);
  return LanguageModel::Bind(connection_, std::move(request), weights);
}

absl::StatusOr<std::map<std::string, std::string>> Client::GetModelFiles(
    std::string_view name) const {
  auto request = Naming<v1::GetModelRequest>(name);
  request.set_return_files(true);
  ABSL_ASSIGN_OR_RETURN(
      const v1::GetModelResponse model,
      connection_->transport().Call(&Stub::GetModel, request, Idempotence::kStateless));
  return std::map<std::string, std::string>(model.files().begin(), model.files().end());
}

absl::Status Client::LoadModel(std::string_view name) const {
  return connection_->transport()
      .Call(&Stub::LoadModel, Naming<v1::LoadModelRequest>(name), Idempotence::kNone)
      .status();
}

absl::Status Client::UnloadModel(std::string_view name) const {
  return connection_->transport()
      .Call(&Stub::UnloadModel, Naming<v1::UnloadModelRequest>(name), Idempotence::kNone)
      .status();
}

absl::StatusOr<ResidentTensor> Client::Upload(const HostTensor& tensor) const {
  Transport& transport = connection_->transport();
  const int64_t size_bytes = std::ssize(tensor.bytes);
  // An upload that makes its own tensor could time out just before the reply with the id arrives.
  const bool may_time_out = transport.options().call_timeout != absl::InfiniteDuration();
  if (may_time_out || StripeCount(transport.options(), size_bytes) > 1) {
    ABSL_ASSIGN_OR_RETURN(ResidentTensor resident, Allocate(tensor.type, tensor.dims));
    if (size_bytes != resident.size_bytes()) {
      return Refuse(Reason::kShapeMismatch, "bytes",
                    absl::StrCat("there are ", size_bytes, " bytes, but the tensor takes ",
                                 resident.size_bytes()));
    }
    ABSL_RETURN_IF_ERROR(resident.Write(0, tensor.bytes));
    return resident;
  }
  const auto upload = [&](const std::string& lease_id) -> absl::StatusOr<ResidentTensor> {
    ABSL_ASSIGN_OR_RETURN(
        const v1::UploadResponse response,
        UploadNew(transport, NewTensor(lease_id, tensor.type, tensor.dims), tensor.bytes));
    return ResidentTensor(connection_, lease_id, response.tensor());
  };
  return connection_->lease().Create(upload);
}

absl::StatusOr<ResidentTensor> Client::Allocate(DataType type,
                                                const std::vector<int64_t>& dims) const {
  const auto allocate = [&](const std::string& lease_id) -> absl::StatusOr<ResidentTensor> {
    ABSL_ASSIGN_OR_RETURN(const v1::AllocateResponse response,
                          connection_->lease().Allocate(NewTensor(lease_id, type, dims)));
    return ResidentTensor(connection_, lease_id, response.tensor());
  };
  return connection_->lease().Create(allocate);
}

absl::StatusOr<Stream> Client::OpenStream() const {
  // The lease routes the stream to the replica where later tensors will be.
  ABSL_RETURN_IF_ERROR(connection_->lease().Id().status());
  return Stream(connection_);
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo() const {
  return connection_->transport().Call(&Stub::GetServerInfo, {}, Idempotence::kStateless);
}

}  // namespace kernelwire::client
