#include "client/cpp/resident_tensor.h"

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "client/cpp/internal/call_order.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/region_write.h"
#include "client/cpp/internal/transfers.h"
#include "graph/ir/data_type.h"
#include "graph/validate/fault.h"

namespace kernelwire::client {

ResidentTensor::ResidentTensor(std::shared_ptr<Connection> connection, const std::string& lease_id,
                               const v1::ResidentTensor& tensor)
    : handle_(std::move(connection), RemoteHandle::Kind::kTensor, tensor.tensor_id(), lease_id),
      type_(FromProto(tensor.data_type())),
      dims_(tensor.dims().begin(), tensor.dims().end()),
      size_bytes_(tensor.size_bytes()) {}

v1::TensorView ResidentTensor::View(const std::vector<int64_t>& dims,
                                    const std::vector<int64_t>& strides, int64_t offset) const {
  v1::TensorView view;
  view.set_tensor_id(id());
  view.mutable_dims()->Assign(dims.begin(), dims.end());
  view.mutable_strides()->Assign(strides.begin(), strides.end());
  view.set_offset(offset);
  return view;
}

absl::StatusOr<HostTensor> ResidentTensor::Download() const {
  ABSL_ASSIGN_OR_RETURN(absl::Cord bytes, Read(0, size_bytes_));
  return HostTensor{type_, dims_, std::move(bytes)};
}

absl::StatusOr<absl::Cord> ResidentTensor::Read(int64_t offset_bytes, int64_t size_bytes) const {
  v1::DownloadRequest request;
  request.set_tensor_id(id());
  request.set_offset_bytes(offset_bytes);
  request.set_size_bytes(size_bytes);
  Connection& connection = *handle_.connection();
  const absl::Duration timeout = connection.transport().options().call_timeout;
  ABSL_RETURN_IF_ERROR(AwaitEarlierWork(Accesses().AddRead(id()), timeout));
  absl::StatusOr<absl::Cord> bytes = client::Download(connection.transport(), request);
  return bytes.ok() ? bytes : connection.lease().Explain(bytes.status(), {&id(), 1});
}

absl::Status ResidentTensor::Write(int64_t offset_bytes, const absl::Cord& bytes) const {
  // The server would notice only at the chunk that does not fit, having written the others.
  if (offset_bytes < 0 || offset_bytes > size_bytes_ - std::ssize(bytes)) {
    return Refuse(Reason::kShapeMismatch, "offset_bytes",
                  absl::StrFormat("%d bytes at offset %d do not lie within the tensor's %d",
                                  bytes.size(), offset_bytes, size_bytes_));
  }
  Connection& connection = *handle_.connection();
  const absl::Duration timeout = connection.transport().options().call_timeout;
  ABSL_RETURN_IF_ERROR(AwaitEarlierWork(Accesses().AddWrite(id()), timeout));
  return connection.lease().Explain(WriteRegion(handle_.connection(), id(), offset_bytes, bytes),
                                    {&id(), 1});
}

}  // namespace kernelwire::client
