#include "client/cpp/remote_handle.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/connection.h"

namespace kernelwire::client {

RemoteHandle::RemoteHandle(std::shared_ptr<Connection> connection, Kind kind, std::string id)
    : connection_(std::move(connection)), kind_(kind), id_(std::move(id)) {}

RemoteHandle::RemoteHandle(RemoteHandle&& other) noexcept
    : connection_(std::move(other.connection_)),
      kind_(other.kind_),
      id_(std::move(other.id_)),
      is_owner_(std::exchange(other.is_owner_, false)) {}

RemoteHandle& RemoteHandle::operator=(RemoteHandle other) noexcept {
  std::swap(connection_, other.connection_);
  std::swap(kind_, other.kind_);
  std::swap(id_, other.id_);
  std::swap(is_owner_, other.is_owner_);
  return *this;
}

// What the server does not hear about is freed with the lease.
RemoteHandle::~RemoteHandle() { Release().IgnoreError(); }

absl::Status RemoteHandle::Release() {
  if (!is_owner_) return absl::OkStatus();
  v1::ReleaseRequest request;
  *(kind_ == Kind::kTensor ? request.add_tensor_ids() : request.add_bound_plan_ids()) = id_;
  const absl::Duration timeout = connection_->options().connect_timeout;
  ABSL_RETURN_IF_ERROR(connection_->Call(&Connection::Stub::Release, request, timeout).status());
  is_owner_ = false;
  return absl::OkStatus();
}

}  // namespace kernelwire::client
