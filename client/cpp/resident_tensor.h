#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "base/data_type.h"
#include "client/cpp/host_tensor.h"
#include "client/cpp/internal/remote_handle.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

// A contiguous row-major tensor on the server's device, from Client::Upload or Client::Allocate.
// Destroying it releases it. Its const methods are thread-safe.
class ResidentTensor {
 public:
  const std::string& id() const { return handle_.id(); }
  DataType type() const { return type_; }
  const std::vector<int64_t>& dims() const { return dims_; }
  int64_t size_bytes() const { return size_bytes_; }

  // A part or another layout of it, to bind. Strides and offset are in elements, and empty strides
  // mean contiguous.
  v1::TensorView View(const std::vector<int64_t>& dims, const std::vector<int64_t>& strides = {},
                      int64_t offset = 0) const;

  absl::StatusOr<HostTensor> Download() const;
  absl::StatusOr<absl::Cord> Read(int64_t offset_bytes, int64_t size_bytes) const;
  // After an error, the region may hold any mix of old and new bytes, but no later call's result is
  // overwritten. If the write timed out, later calls on the tensor wait for the server to end it,
  // and the cord is kept until then. If its connection broke, the tensor can only be read.
  absl::Status Write(int64_t offset_bytes, const absl::Cord& bytes) const;

  // Releases it now, and tells how that went. Plans that it is bound to become invalid.
  absl::Status Release() { return handle_.Release(); }

 private:
  friend class Client;

  ResidentTensor(std::shared_ptr<Connection> connection, const std::string& lease_id,
                 const v1::ResidentTensor& tensor);

  RemoteHandle handle_;
  DataType type_;
  std::vector<int64_t> dims_;
  int64_t size_bytes_;
};

}  // namespace kernelwire::client
