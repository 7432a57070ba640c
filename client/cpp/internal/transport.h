#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/internal/endpoint.h"
#include "client/cpp/internal/retry.h"
#include "client/cpp/options.h"
#include "graph/validate/fault.h"
#include "grpcpp/client_context.h"
#include "kernelwire/v1/service.grpc.pb.h"

namespace kernelwire::client {

using Stub = v1::KernelService::Stub;

// Makes RPCs to one address, with a client's credentials, route, deadlines and retries.
// Thread-safe.
class Transport {
 public:
  template <typename Request, typename Response>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

  Transport(Endpoint endpoint, ClientOptions options);

  const ClientOptions& options() const { return options_; }
  Stub& stub() { return *stub_; }
  // Further connections, opened on first use, so that no small call waits behind a large upload.
  Stub& upload_stub(int index);

  // The server's limit, once it has told it.
  int64_t max_message_bytes() const { return max_message_bytes_; }
  void set_max_message_bytes(int64_t bytes) { max_message_bytes_ = bytes; }

  // Names the replica that holds the lease, for proxies. Empty while there is none.
  void SetRoute(std::string route);

  std::unique_ptr<grpc::ClientContext> NewStreamContext();

  // Makes an RPC through `attempt`, and again with a new context for as long as Retry says.
  absl::Status Run(Idempotence idempotence, absl::Duration timeout,
                   absl::FunctionRef<grpc::Status(grpc::ClientContext&)> attempt);

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request,
                                Idempotence idempotence, absl::Duration timeout) {
    Response response;
    ABSL_RETURN_IF_ERROR(Run(idempotence, timeout, [&](grpc::ClientContext& context) {
      return (stub().*method)(&context, request, &response);
    }));
    return response;
  }
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request,
                                Idempotence idempotence) {
    return Call(method, request, idempotence, options_.call_timeout);
  }

  // The server sees that a call was given up before it sees a later one on the same connection. For
  // later work on other connections, flushing makes a round trip if one was given up since the
  // last.
  void NoteCancellation() { ++noted_cancellations_; }
  absl::Status FlushCancellations();

 private:
  // Fails if a mistake in the TLS settings is the cause of `failure`, which no retry would cure.
  absl::Status CheckTls(const std::string& failure) const;
  void AddRoute(grpc::ClientContext& context);

  const Endpoint endpoint_;
  const ClientOptions options_;
  const std::unique_ptr<Stub> stub_;
  std::atomic<bool> has_been_answered_ = false;
  std::atomic<int64_t> noted_cancellations_ = 0;
  std::atomic<int64_t> flushed_cancellations_ = 0;
  std::atomic<int64_t> max_message_bytes_ = std::numeric_limits<int64_t>::max();

  absl::Mutex mutex_;
  std::string route_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Stub>> upload_stubs_ ABSL_GUARDED_BY(mutex_);
};

// How a finished RPC failed. Unless the server says otherwise, its run may have begun.
v1::Error ErrorOf(const grpc::Status& status, const grpc::ClientContext& context);

bool HasReason(const absl::Status& status, Reason reason);

}  // namespace kernelwire::client
