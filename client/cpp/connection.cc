#include "client/cpp/connection.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "grpcpp/create_channel.h"

namespace kernelwire::client {
namespace {

constexpr size_t kChunkBytes = 1 << 20;

// So a lease survives one renewal that is lost.
constexpr int kRenewalsPerTtl = 3;
constexpr absl::Duration kShortestRenewalPeriod = absl::Milliseconds(10);

// With these off, the thread that waits for a reply reads the socket, instead of being woken by
// one of gRPC's threads.
constexpr char kInlineIoExperiments[] =
    "-event_engine_client,-event_engine_listener,-event_engine_for_all_other_endpoints,"
    "-event_engine_dns";

std::shared_ptr<grpc::Channel> OpenChannel(std::string_view address, const ClientOptions& options) {
  if (options.low_latency) setenv("GRPC_EXPERIMENTS", kInlineIoExperiments, /*overwrite=*/0);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Each client has its own socket.
  return grpc::CreateCustomChannel(std::string(address), grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

Connection::Connection(std::string_view address, const ClientOptions& options)
    : options_(options), stub_(v1::KernelService::NewStub(OpenChannel(address, options))) {}

Connection::~Connection() {
  v1::CloseLeaseRequest request;
  {
    absl::MutexLock lock(mutex_);
    closing_ = true;
    request.set_lease_id(lease_.lease_id());
  }
  if (renewer_.joinable()) renewer_.join();
  if (request.lease_id().empty()) return;
  // If the server does not hear this, the lease expires.
  Call(&Stub::CloseLease, request, options_.connect_timeout).IgnoreError();
}

std::unique_ptr<grpc::ClientContext> Connection::NewContext(absl::Duration timeout) {
  auto context = std::make_unique<grpc::ClientContext>();
  context->set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  absl::MutexLock lock(mutex_);
  if (!lease_.route().empty()) context->AddMetadata("kernelwire-route", lease_.route());
  return context;
}

absl::StatusOr<v1::UploadResponse> Connection::Upload(v1::UploadRequest target,
                                                      const absl::Cord& bytes) {
  const auto context = NewContext(options_.call_timeout);
  v1::UploadResponse response;
  const auto writer = stub_->Upload(context.get(), &response);
  v1::UploadRequest request = std::move(target);
  size_t offset = 0;
  do {
    request.set_chunk(bytes.Subcord(offset, kChunkBytes));
    if (!writer->Write(request)) break;  // Finish tells why.
    request.clear_target();
    offset += kChunkBytes;
  } while (offset < bytes.size());
  writer->WritesDone();
  ABSL_RETURN_IF_ERROR(FromGrpc(writer->Finish()));
  return response;
}

absl::StatusOr<absl::Cord> Connection::Download(const v1::DownloadRequest& request) {
  const auto context = NewContext(options_.call_timeout);
  const auto reader = stub_->Download(context.get(), request);
  absl::Cord bytes;
  for (v1::DownloadResponse response; reader->Read(&response);) bytes.Append(response.chunk());
  ABSL_RETURN_IF_ERROR(FromGrpc(reader->Finish()));
  return bytes;
}

absl::StatusOr<std::string> Connection::LeaseId() {
  absl::MutexLock open_lock(open_mutex_);
  if (absl::MutexLock lock(mutex_); !lease_.lease_id().empty()) return lease_.lease_id();

  v1::OpenLeaseRequest request;
  request.set_ttl_ms(absl::ToInt64Milliseconds(options_.lease_ttl));
  ABSL_ASSIGN_OR_RETURN(v1::OpenLeaseResponse lease, Call(&Stub::OpenLease, request));
  absl::MutexLock lock(mutex_);
  lease_ = std::move(lease);
  if (!renewer_.joinable()) renewer_ = std::thread([this] { RenewUntilClosed(); });
  return lease_.lease_id();
}

void Connection::ForgetLease(std::string_view lease_id) {
  absl::MutexLock lock(mutex_);
  if (lease_.lease_id() == lease_id) lease_.Clear();
}

void Connection::RenewUntilClosed() {
  const auto has_work = [this] { return closing_ || !lease_.lease_id().empty(); };
  while (true) {
    v1::RenewLeaseRequest request;
    absl::Duration period;
    {
      absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      period = absl::Milliseconds(lease_.ttl_ms()) / kRenewalsPerTtl;
      period = std::max(period, kShortestRenewalPeriod);
      if (mutex_.AwaitWithTimeout(absl::Condition(&closing_), period)) return;
      request.set_lease_id(lease_.lease_id());
    }
    const auto renewed =
        Call(&Stub::RenewLease, request, std::min(period, options_.connect_timeout));
    if (HasReason(renewed.status(), Reason::kLeaseNotFound)) ForgetLease(request.lease_id());
  }
}

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.ok()) return absl::OkStatus();
  return FromRpcDetails(status.error_code(), status.error_message(), status.error_details());
}

bool HasReason(const absl::Status& status, Reason reason) {
  return std::ranges::any_of(FaultsOf(status),
                             [&](const Fault& fault) { return fault.reason == reason; });
}

}  // namespace kernelwire::client
