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
#include "client/cpp/connection.h"
#include "graph/data_type.h"

namespace kernelwire::client {
namespace {

using Stub = Connection::Stub;

v1::AllocateRequest NewTensor(const std::string& lease_id, DataType type,
                              const std::vector<int64_t>& dims) {
  v1::AllocateRequest request;
  request.set_lease_id(lease_id);
  request.set_data_type(ToProto(type));
  request.mutable_dims()->Assign(dims.begin(), dims.end());
  return request;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  auto connection = std::make_shared<Connection>(address, options);
  absl::Status status =
      connection->Call(&Stub::GetServerInfo, {}, options.connect_timeout).status();
  if (status.ok()) return Client(std::move(connection));
  if (!FaultsOf(status).empty()) return status;  // It is ours, and says why it refuses.
  return absl::UnavailableError(
      absl::StrCat("no kernelwire server answers at ", address, " (", status.message(), ")"));
}

absl::StatusOr<Plan> Client::Compile(v1::Graph graph,
                                     const std::map<std::string, int64_t>& dim_sizes) const {
  v1::CompileRequest request;
  *request.mutable_graph() = std::move(graph);
  request.mutable_dim_sizes()->insert(dim_sizes.begin(), dim_sizes.end());
  ABSL_ASSIGN_OR_RETURN(v1::CompileResponse response, connection_->Call(&Stub::Compile, request));
  return Plan(std::make_shared<const Plan::Source>(connection_, std::move(*request.mutable_graph()),
                                                   std::move(response)));
}

absl::StatusOr<ResidentTensor> Client::Upload(const HostTensor& tensor) const {
  const auto upload = [&](const std::string& lease_id) {
    v1::UploadRequest target;
    *target.mutable_create() = NewTensor(lease_id, tensor.type, tensor.dims);
    return connection_->Upload(std::move(target), tensor.bytes);
  };
  ABSL_ASSIGN_OR_RETURN(const v1::UploadResponse response, connection_->WithLease(upload));
  return ResidentTensor(connection_, response.tensor());
}

absl::StatusOr<ResidentTensor> Client::Allocate(DataType type,
                                                const std::vector<int64_t>& dims) const {
  const auto allocate = [&](const std::string& lease_id) {
    return connection_->Call(&Stub::Allocate, NewTensor(lease_id, type, dims));
  };
  ABSL_ASSIGN_OR_RETURN(const v1::AllocateResponse response, connection_->WithLease(allocate));
  return ResidentTensor(connection_, response.tensor());
}

absl::StatusOr<Stream> Client::OpenStream() const {
  // The lease routes the stream to the replica where later tensors will be.
  ABSL_RETURN_IF_ERROR(connection_->LeaseId().status());
  return Stream(connection_);
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo() const {
  return connection_->Call(&Stub::GetServerInfo, {});
}

}  // namespace kernelwire::client
