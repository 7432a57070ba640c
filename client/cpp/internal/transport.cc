#include "client/cpp/internal/transport.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/fork.h"
#include "client/cpp/internal/tls_mistakes.h"

namespace kernelwire::client {
namespace {

// Until a server has answered, a failure most likely means a wrong address or certificate.
constexpr absl::Duration kFirstContactPatience = absl::Milliseconds(250);

// What gRPC makes of a stream that a proxy resets or a dying server abandons.
bool LooksDropped(grpc::StatusCode code) {
  return code == grpc::INTERNAL || code == grpc::UNKNOWN || code == grpc::CANCELLED;
}

}  // namespace

Transport::Transport(Endpoint endpoint, ClientOptions options)
    : endpoint_(std::move(endpoint)),
      options_(std::move(options)),
      stub_(v1::KernelService::NewStub(endpoint_.OpenChannel())) {}

Stub& Transport::upload_stub(int index) {
  const absl::MutexLock lock(mutex_);
  while (std::ssize(upload_stubs_) <= index) {
    upload_stubs_.push_back(v1::KernelService::NewStub(endpoint_.OpenChannel()));
  }
  return *upload_stubs_[index];
}

void Transport::SetRoute(std::string route) {
  const absl::MutexLock lock(mutex_);
  route_ = std::move(route);
}

std::unique_ptr<grpc::ClientContext> Transport::NewStreamContext() {
  auto context = std::make_unique<grpc::ClientContext>();
  endpoint_.Authorize(*context);
  AddRoute(*context);
  return context;
}

absl::Status Transport::Run(Idempotence idempotence, absl::Duration timeout,
                            absl::FunctionRef<grpc::Status(grpc::ClientContext&)> attempt) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  const absl::Time deadline = absl::Now() + timeout;
  const absl::Duration patience = has_been_answered_
                                      ? options_.retry_timeout
                                      : std::min(options_.retry_timeout, kFirstContactPatience);
  Retry retry(idempotence, patience, deadline);
  for (bool is_first = true;; is_first = false) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(deadline));
    endpoint_.Authorize(context);
    // The lease's replica may be the one that is failing.
    if (is_first || idempotence != Idempotence::kStateless) AddRoute(context);
    const grpc::Status status = attempt(context);
    if (status.ok()) {
      has_been_answered_ = true;
      return absl::OkStatus();
    }
    if (status.error_code() == grpc::DEADLINE_EXCEEDED) NoteCancellation();
    if (status.error_code() == grpc::UNAVAILABLE)
      ABSL_RETURN_IF_ERROR(CheckTls(status.error_message()));
    const v1::Error error = ErrorOf(status, context);
    const std::optional<absl::Time> next = retry.After(error);
    if (!next) return FromErrorProto(error);
    absl::SleepFor(*next - absl::Now());
  }
}

absl::Status Transport::FlushCancellations() {
  const int64_t noted = noted_cancellations_;
  if (noted == flushed_cancellations_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Call(&Stub::GetServerInfo, {}, Idempotence::kReadOnly).status());
  flushed_cancellations_ = noted;
  return absl::OkStatus();
}

absl::Status Transport::CheckTls(const std::string& failure) const {
  std::string_view mistake = NamedTlsMistake(failure);
  // A server that has answered and now hangs up is more likely restarting.
  if (mistake.empty() && !has_been_answered_) {
    mistake = ProbeForTlsMistake(failure, endpoint_, options_);
  }
  if (mistake.empty()) return absl::OkStatus();
  return Refuse(Reason::kTlsHandshakeFailed, "",
                absl::StrCat("the TLS handshake failed: ", mistake, " (", failure, ")"));
}

void Transport::AddRoute(grpc::ClientContext& context) {
  const absl::MutexLock lock(mutex_);
  if (!route_.empty()) context.AddMetadata("kernelwire-route", route_);
}

v1::Error ErrorOf(const grpc::Status& status, const grpc::ClientContext& context) {
  v1::Error error = ToErrorProto(
      FromRpcDetails(status.error_code(), status.error_message(), status.error_details()));
  if (status.error_details().empty()) {
    error.set_run_began(true);
    if (LooksDropped(status.error_code())) error.set_code(grpc::UNAVAILABLE);
  }
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto found = trailers.find("grpc-retry-pushback-ms"); found != trailers.end()) {
    int64_t ms = 0;
    const bool is_number = absl::SimpleAtoi({found->second.data(), found->second.size()}, &ms);
    error.set_retry_after_ms(is_number ? ms : -1);
  }
  return error;
}

bool HasReason(const absl::Status& status, Reason reason) {
  return !status.ok() && std::ranges::any_of(FaultsOf(status), [&](const Fault& fault) {
    return fault.reason == reason;
  });
}

}  // namespace kernelwire::client
