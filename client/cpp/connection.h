#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/options.h"
#include "graph/fault.h"
#include "grpcpp/client_context.h"
#include "kernelwire/v1/service.grpc.pb.h"

namespace kernelwire::client {

// The channel and the lease that a Client and everything made from it share. Thread-safe. It is
// private to the library, and the only header in it that includes gRPC's.
class Connection {
 public:
  using Stub = v1::KernelService::Stub;
  template <typename Request, typename Response>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

  Connection(std::string_view address, const ClientOptions& options);
  ~Connection();

  const ClientOptions& options() const { return options_; }
  Stub& stub() { return *stub_; }

  // A context that times out and that routes to the lease's replica.
  std::unique_ptr<grpc::ClientContext> NewContext(absl::Duration timeout);

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request,
                                absl::Duration timeout);
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request) {
    return Call(method, request, options_.call_timeout);
  }

  // `target` says where the bytes go. They travel in chunks.
  absl::StatusOr<v1::UploadResponse> Upload(v1::UploadRequest target, const absl::Cord& bytes);
  absl::StatusOr<absl::Cord> Download(const v1::DownloadRequest& request);

  // The id of the lease, which is opened on first use and then renewed in the background.
  absl::StatusOr<std::string> LeaseId();

  // Returns call(lease id). If the server has lost the lease, repeats that once with a new one.
  template <typename Function>
  auto WithLease(Function call) -> decltype(call(std::string()));

 private:
  void ForgetLease(std::string_view lease_id);
  void RenewUntilClosed();

  const ClientOptions options_;
  const std::unique_ptr<Stub> stub_;

  absl::Mutex open_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);  // Held while a lease is being opened.
  std::thread renewer_ ABSL_GUARDED_BY(open_mutex_);

  absl::Mutex mutex_;
  v1::OpenLeaseResponse lease_ ABSL_GUARDED_BY(mutex_);  // Empty while there is none.
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
};

// Keeps the code and the message, and attaches the faults in the details (see FaultsOf).
absl::Status FromGrpc(const grpc::Status& status);

bool HasReason(const absl::Status& status, Reason reason);

template <typename Request, typename Response>
absl::StatusOr<Response> Connection::Call(Method<Request, Response> method, const Request& request,
                                          absl::Duration timeout) {
  Response response;
  const grpc::Status status = (stub().*method)(NewContext(timeout).get(), request, &response);
  if (!status.ok()) return FromGrpc(status);
  return response;
}

template <typename Function>
auto Connection::WithLease(Function call) -> decltype(call(std::string())) {
  for (int attempt = 0;; ++attempt) {
    const absl::StatusOr<std::string> lease_id = LeaseId();
    if (!lease_id.ok()) return lease_id.status();
    auto result = call(*lease_id);
    if (attempt > 0 || !HasReason(result.status(), Reason::kLeaseNotFound)) return result;
    ForgetLease(*lease_id);
  }
}

}  // namespace kernelwire::client
