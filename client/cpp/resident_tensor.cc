#include "client/cpp/resident_tensor.h"

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "client/cpp/connection.h"
#include "graph/data_type.h"

namespace kernelwire::client {

ResidentTensor::ResidentTensor(std::shared_ptr<Connection> connection,
                               const v1::ResidentTensor& tensor)
    : handle_(std::move(connection), RemoteHandle::Kind::kTensor, tensor.tensor_id()),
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
  return handle_.connection().Download(request);
}

absl::Status ResidentTensor::Write(int64_t offset_bytes, const absl::Cord& bytes) const {
  v1::UploadRequest target;
  target.mutable_region()->set_tensor_id(id());
  target.mutable_region()->set_offset_bytes(offset_bytes);
  return handle_.connection().Upload(std::move(target), bytes).status();
}

}  // namespace kernelwire::client
