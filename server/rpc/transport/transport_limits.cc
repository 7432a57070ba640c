#include "server/rpc/transport/transport_limits.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"
#include "grpcpp/resource_quota.h"
#include "server/rpc/transport/parse_work.h"

namespace kernelwire {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;
// For health checks and renewals on a connection whose calls and streams are at their limits.
constexpr int64_t kSpareStreams = 1024;
// A peer that vanished without a word is found this soon, and what its calls held is freed.
constexpr int kKeepaliveMs = 60'000;
// Clients ping to find a frozen server. By default gRPC drops those that do so within five minutes.
constexpr int kMinClientPingPeriodMs = 1000;

// Each of these takes a fraction of a millisecond to parse.
constexpr int64_t kMaxUnscreenedBytes = int64_t{16} << 10;
constexpr int64_t kMaxInPlaceFields = 8192;
constexpr int64_t kMaxInPlaceCopyBytes = int64_t{256} << 10;
constexpr Seconds kParseTimePerByte{5e-9};
// About what the costliest field takes once it is parsed: an empty message, of two bytes.
constexpr int64_t kParsedBytesPerField = 128;

int AsInt(int64_t number) { return static_cast<int>(std::min<int64_t>(number, INT_MAX)); }

absl::Status Judge(const ParseWork& work, const google::protobuf::Descriptor& type,
                   const Limits& limits) {
  if (work.fields > limits.max_message_fields) {
    return RefuseAtLimit(Reason::kLimitExceeded, "the request has too many fields",
                         "max_message_fields", limits.max_message_fields);
  }
  if (work.is_well_formed) return absl::OkStatus();
  return Refuse(Reason::kInvalidValue, "",
                absl::StrCat("the request is not a well-formed ", type.full_name()));
}

}  // namespace

void ApplyLimits(const Limits& limits, grpc::ServerBuilder& builder) {
  // gRPC's own refusal names no flag, so it is kept for requests that are far too large.
  const int64_t received_bytes = limits.max_message_bytes + 64 * kMebibyte;
  builder.SetMaxReceiveMessageSize(AsInt(received_bytes));

  // Admitted requests stay in gRPC's buffers, beside those that are still arriving. As this fills,
  // gRPC slows the senders down, and when it is full it ends streams.
  grpc::ResourceQuota buffers("kernelwire");
  buffers.Resize(2 * (limits.max_inflight_bytes + received_bytes));
  builder.SetResourceQuota(buffers);

  const int streams = AsInt(limits.max_inflight_calls + limits.max_open_streams + kSpareStreams);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, streams);
  // Below these, a burst waits to be refused by us, with a reason and a time to retry.
  builder.AddChannelArgument(GRPC_ARG_SERVER_MAX_PENDING_REQUESTS, streams);
  builder.AddChannelArgument(GRPC_ARG_SERVER_MAX_PENDING_REQUESTS_HARD_LIMIT, AsInt(2L * streams));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kMinClientPingPeriodMs);
}

bool NeedsScreening(const grpc::ByteBuffer& request, const Limits& limits) {
  return std::cmp_greater(request.Length(), std::min({kMaxUnscreenedBytes, limits.max_message_bytes,
                                                      limits.max_message_fields}));
}

void Screen(Engine& engine, const Caller& caller, const google::protobuf::MethodDescriptor& method,
            grpc::ByteBuffer& request, Done<Quota::Share> then) {
  const Limits& limits = engine.options().limits;
  const auto bytes = static_cast<int64_t>(request.Length());
  if (bytes > limits.max_message_bytes) {
    return then(RefuseAtLimit(Reason::kLimitExceeded,
                              absl::StrCat("the request has ", bytes, " bytes"),
                              "max_message_bytes", limits.max_message_bytes));
  }
  const google::protobuf::Descriptor& type = *method.input_type();
  const ParseWork glance = MeasureParseWork(request, type, kMaxInPlaceFields);
  if (glance.fields <= kMaxInPlaceFields && glance.copied_bytes <= kMaxInPlaceCopyBytes) {
    if (absl::Status judged = Judge(glance, type, limits); !judged.ok()) return then(judged);
    return then(Quota::Share());
  }

  // A stream has one message here at a time, and a refusal at this point would end all of it.
  const bool is_streamed = method.client_streaming();
  const Admission::Request waiting = {.is_call = !is_streamed,
                                      .bytes = is_streamed ? 0 : bytes,
                                      .for_lease = true};  // Nobody can tell yet.
  StatusDone measure = [&engine, &request, &type, &limits, is_streamed, tenant = caller.tenant,
                        then = std::move(then)](absl::Status status) mutable {
    if (!status.ok()) return then(std::move(status));
    const ParseWork work = MeasureParseWork(request, type, limits.max_message_fields);
    if (status = Judge(work, type, limits); !status.ok()) return then(std::move(status));
    // Admission counts the copies, but a stream's call may wait for long before it gets there.
    then(engine.admission().ReserveBytes(
        tenant, work.fields * kParsedBytesPerField + (is_streamed ? work.copied_bytes : 0)));
  };
  if (!engine.admission().Admit(caller.tenant, waiting, measure)) return;
  engine.compile_threads().Post(
      caller.tenant, kParseTimePerByte * bytes,
      [caller, measure = std::move(measure)]() mutable { measure(caller.GivenUp()); });
}

}  // namespace kernelwire
