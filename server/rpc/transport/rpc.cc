#include "server/rpc/transport/rpc.h"

#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"
#include "server/rpc/transport/transport_limits.h"

namespace kernelwire {
namespace {

using Serialization = grpc::SerializationTraits<google::protobuf::MessageLite>;

// Smaller replies take less memory than their RPCs do, and are not worth counting.
constexpr size_t kMinHeldBytes = 4096;
constexpr std::chrono::years kForever(1);

}  // namespace

void Rpc::Listen(const Route& route) {
  const std::shared_ptr<Rpc> rpc = route.create(route);
  // Comes on a cancel, at the deadline, and at the normal end, when stopping is harmless.
  void* ended = rpc->Then([&rpc = *rpc](bool /*ok*/) {
    rpc.was_cancelled_ = rpc.context_.IsCancelled();
    rpc.cancellation_.request_stop();
  });
  rpc->context_.AsyncNotifyWhenDone(ended);
  void* arrived = rpc->Then([&rpc = *rpc, ended](bool ok) {
    if (!ok) return delete static_cast<Event*>(ended);  // It never comes for a call not begun.
    rpc.OnArrival();
    Listen(rpc.route_);
  });
  route.service.RequestAsyncBidiStreaming(route.method, &rpc->context_, &rpc->stream_, &route.queue,
                                          &route.queue, arrived);
}

Rpc::Rpc(const Route& route) : route_(route) { ++route_.live_rpcs; }

Rpc::~Rpc() {
  if (arrival_) {
    const absl::Status status = was_cancelled_ ? Cancelled() : status_;
    const google::protobuf::MethodDescriptor& method = route_.tally.method;
    const bool is_stream_of_calls = method.client_streaming() && method.server_streaming();
    if (!is_stream_of_calls) route_.tally.latency.Record(Clock::now() - *arrival_);
    if (!is_stream_of_calls || !status.ok()) {
      route_.recorder.Record(route_.tally, status, tenant_, context_);
    }
  }
  --route_.live_rpcs;
}

void Rpc::OnArrival() {
  arrival_ = Clock::now();
  if (absl::StatusOr<Identity> identity = route_.access.Identify(context_); identity.ok()) {
    is_authenticated_ = true;
    tenant_ = std::move(identity->tenant);
    on_revoked_.emplace(identity->revoked, [this] { context_.TryCancel(); });
  } else if (!route_.is_public) {
    return Finish(identity.status());
  }

  if (const auto left = context_.deadline() - std::chrono::system_clock::now(); left < kForever) {
    deadline_ = *arrival_ + left;
  }
  const google::protobuf::MethodDescriptor& method = route_.tally.method;
  if (method.client_streaming() || method.server_streaming()) {
    Admission& admission = route_.engine.admission();
    absl::StatusOr<Quota::Share> place =
        route_.is_public ? admission.OpenWatch(tenant_) : admission.OpenStream(tenant_);
    if (!place.ok()) return Finish(place.status());
    stream_place_ = *std::move(place);
  }
  Begin();
}

Caller Rpc::caller() const {
  CHECK(arrival_) << "the tenant is not known before Begin";
  return {.tenant = tenant_, .cancelled = cancellation_.get_token(), .deadline = deadline_};
}

void Rpc::Read(grpc::ByteBuffer& bytes, Event event) {
  screened_ = Quota::Share();
  stream_.Read(&bytes, Then([this, &bytes, event = std::move(event)](bool ok) mutable {
    read_place_ = {};
    if (!ok || !NeedsScreening(bytes, route_.engine.options().limits)) return event(ok);
    Screen(route_.engine, caller(), route_.tally.method, bytes,
           [self = shared_from_this(),
            event = std::move(event)](absl::StatusOr<Quota::Share> screened) mutable {
             self->screened_ = std::move(screened);
             event(/*ok=*/true);
           });
  }));
}

void Rpc::Write(const grpc::ByteBuffer& bytes, Event event, grpc::WriteOptions options) {
  stream_.Write(bytes, options,
                Then([held = Hold(bytes), event = std::move(event)](bool ok) mutable {
                  held = {};
                  event(ok);
                }));
}

absl::Status Rpc::Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) const {
  if (screened_.ok()) return kernelwire::Parse(bytes, message);
  bytes.Clear();
  return screened_.status();
}

Quota::Share Rpc::Hold(const grpc::ByteBuffer& reply) const {
  if (reply.Length() < kMinHeldBytes) return {};
  return route_.engine.admission().Hold(tenant_, static_cast<int64_t>(reply.Length()));
}

void Rpc::ReadRequest(absl::AnyInvocable<void(grpc::ByteBuffer& request)> then) {
  if (!is_authenticated_) {
    const grpc::Slice nothing;
    request_ = grpc::ByteBuffer(&nothing, 1);
    return then(request_);
  }
  Read(request_, [this, then = std::move(then)](bool ok) mutable {
    if (!ok) return Finish(Refuse(Reason::kInvalidValue, "", "the call has no request"));
    screened_.ok() ? then(request_) : Finish(screened_.status());
  });
}

void Rpc::Finish(const absl::Status& status) {
  status_ = status;
  stream_place_ = {};
  if (status.ok()) return stream_.Finish(grpc::Status::OK, Then());
  if (const std::optional<std::chrono::milliseconds> wait = RetryAfter(status)) {
    context_.AddTrailingMetadata("grpc-retry-pushback-ms", absl::StrCat(wait->count()));
  }
  const auto code = static_cast<grpc::StatusCode>(status.code());
  stream_.Finish({code, ToRpcMessage(status), ToRpcDetails(status)}, Then());
}

void Rpc::Reply(const absl::StatusOr<grpc::ByteBuffer>& reply, Event sent) {
  if (!reply.ok()) return Finish(reply.status());
  stream_place_ = {};
  stream_.WriteAndFinish(
      *reply, {}, grpc::Status::OK,
      Then([held = Hold(*reply), sent = std::move(sent)](bool ok) mutable { sent(ok); }));
}

void Rpc::CountStreamedCall(const absl::Status& status, Clock::time_point arrival) {
  route_.tally.latency.Record(Clock::now() - arrival);
  route_.recorder.Record(route_.tally, status, tenant_, context_);
}

void* Rpc::Then(Event event) {
  return new Event(
      [self = shared_from_this(), event = std::move(event)](bool ok) mutable { event(ok); });
}

absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) {
  if (Serialization::Deserialize(&bytes, &message).ok()) return absl::OkStatus();
  return Refuse(Reason::kInvalidValue, "",
                absl::StrCat("the request is not a well-formed ", message.GetTypeName()));
}

absl::StatusOr<grpc::ByteBuffer> Serialize(const google::protobuf::MessageLite& message) {
  grpc::ByteBuffer bytes;
  bool is_owned = false;
  if (Serialization::Serialize(message, &bytes, &is_owned).ok()) return bytes;
  return Refuse(Reason::kLimitExceeded, "", "the reply is too large for one message");
}

}  // namespace kernelwire
