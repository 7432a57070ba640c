#pragma once

#include <future>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/internal/transport.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

// What a client's resident tensors and bound plans belong to. It opens on first use, and again if
// the server has lost it. A thread renews it. Thread-safe.
class Lease {
 public:
  explicit Lease(Transport& transport);
  ~Lease();

  // Closes every lease in this process for good, as it does when it exits.
  static void CloseAll();

  absl::StatusOr<std::string> Id();

  // Returns make(lease id). If the lease turns out to be lost, so is all that the first attempt
  // may have made, and a second one follows under a new lease.
  template <typename Function>
  auto Create(Function make) -> decltype(make(std::string())) {
    ABSL_ASSIGN_OR_RETURN(std::string lease_id, Id());
    CollectGarbage();  // Its room may be needed.
    auto made = make(lease_id);
    if (made.ok() || !ShowsLoss(made.status(), lease_id)) return made;
    ABSL_ASSIGN_OR_RETURN(lease_id, Id());
    return make(lease_id);
  }

  // A tensor that the server makes after the call has timed out is released.
  absl::StatusOr<v1::AllocateResponse> Allocate(const v1::AllocateRequest& request);

  // Notes which lease a tensor or a bound plan was made under, until Forget.
  void Adopt(const std::string& id, const std::string& lease_id);
  void Forget(const std::string& id);
  // Makes the request once the server can be reached again.
  void ReleaseLater(v1::ReleaseRequest request);

  // The server cannot tell why it does not know an id. If that is how a request that used these
  // `ids` failed, and one went with its lease, returns an error that says so. Otherwise `error`.
  absl::Status Explain(absl::Status error, std::span<const std::string> ids);
  // Asks the server, and returns that error if one of the `ids` went with its lease.
  absl::Status CheckHeld(std::span<const std::string> ids, const std::string& field);

 private:
  using Allocation = std::future<absl::StatusOr<v1::AllocateResponse>>;

  void Close();
  bool ShowsLoss(const absl::Status& error, const std::string& lease_id);
  // Whether it was renewed. Drops the lease if it is gone, or must have expired.
  bool Renew(Idempotence idempotence, absl::Duration timeout);
  void CollectGarbage();
  void RenewUntilClosed();

  Transport& transport_;

  absl::Mutex open_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);  // Held while a lease is being opened.
  std::thread renewer_ ABSL_GUARDED_BY(open_mutex_);

  absl::Mutex mutex_;
  std::string id_ ABSL_GUARDED_BY(mutex_);  // Empty while there is none.
  absl::Duration ttl_ ABSL_GUARDED_BY(mutex_);
  absl::Time renewed_at_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::string> lease_ids_by_id_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::ReleaseRequest> garbage_ ABSL_GUARDED_BY(mutex_);
  std::stop_source closed_;
  std::vector<Allocation> late_allocations_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
};

// The resident tensors and the bound plan that a request names.
std::vector<std::string> LeasedIds(const google::protobuf::RepeatedPtrField<v1::Binding>& bindings);
std::vector<std::string> LeasedIds(const v1::ExecuteRequest& request);

}  // namespace kernelwire::client
