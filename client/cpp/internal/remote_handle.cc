#include "client/cpp/internal/remote_handle.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/internal/call_order.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/fork.h"

namespace kernelwire::client {

RemoteHandle::RemoteHandle(std::shared_ptr<Connection> connection, Kind kind, std::string id,
                           const std::string& lease_id)
    : connection_(std::move(connection)), kind_(kind), id_(std::move(id)) {
  connection_->lease().Adopt(id_, lease_id);
}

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

RemoteHandle::~RemoteHandle() {
  if (!CheckNotForked().ok() || Release().ok()) return;
  Disown();
  connection_->lease().ReleaseLater(NewReleaseRequest());
}

absl::Status RemoteHandle::Release() {
  if (!is_owner_) return absl::OkStatus();
  Transport& transport = connection_->transport();
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  if (kind_ == Kind::kTensor) {  // A stream keeps its bound plans itself.
    ABSL_RETURN_IF_ERROR(
        AwaitEarlierCalls(Accesses().AddWrite(id_), transport.options().call_timeout));
  }
  const auto released = transport.Call(&Stub::Release, NewReleaseRequest(), Idempotence::kNone,
                                       transport.options().connect_timeout);
  if (!released.ok() && !absl::IsNotFound(released.status())) return released.status();
  Disown();
  return absl::OkStatus();
}

void RemoteHandle::Disown() {
  ForgetAbandonedWrite(id_);
  connection_->lease().Forget(id_);
  is_owner_ = false;
}

v1::ReleaseRequest RemoteHandle::NewReleaseRequest() const {
  v1::ReleaseRequest request;
  *(kind_ == Kind::kTensor ? request.add_tensor_ids() : request.add_bound_plan_ids()) = id_;
  return request;
}

}  // namespace kernelwire::client
