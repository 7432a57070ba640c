#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

class Connection;

// Owns a resident tensor or a bound plan, and keeps its lease open.
class RemoteHandle {
 public:
  enum class Kind { kTensor, kBoundPlan };

  RemoteHandle(std::shared_ptr<Connection> connection, Kind kind, std::string id,
               const std::string& lease_id);
  RemoteHandle(RemoteHandle&& other) noexcept;
  RemoteHandle& operator=(RemoteHandle other) noexcept;
  ~RemoteHandle();

  const std::shared_ptr<Connection>& connection() const { return connection_; }
  const std::string& id() const { return id_; }

  // Does nothing once it has succeeded. What the server no longer has counts as released.
  absl::Status Release();

 private:
  void Disown();
  v1::ReleaseRequest NewReleaseRequest() const;

  std::shared_ptr<Connection> connection_;
  Kind kind_;
  std::string id_;
  bool is_owner_ = true;
};

}  // namespace kernelwire::client
