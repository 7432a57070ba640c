#include "graph/validate/fault.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace kernelwire {
namespace {

using Code = absl::StatusCode;

// The payload of an absl::Status is a v1::Error without its code and message.
constexpr std::string_view kPayloadUrl = "type.googleapis.com/kernelwire.v1.Error";
constexpr std::string_view kErrorInfoUrl = "type.googleapis.com/google.rpc.ErrorInfo";
constexpr std::string_view kBadRequestUrl = "type.googleapis.com/google.rpc.BadRequest";
constexpr std::string_view kDomain = "kernelwire";
constexpr std::string_view kRunBeganKey = "run_began";

constexpr size_t kMaxQuotedBytes = 128;
constexpr size_t kMaxFieldBytes = 256;
constexpr size_t kMaxMessageBytes = 2048;
// The message travels twice, and binary metadata may grow by a third.
constexpr size_t kMaxRpcMessageBytes = 1280;
constexpr size_t kMaxRpcViolationBytes = 3072;

struct ReasonInfo {
  std::string_view name;
  Code code;
};

// In the order of Reason.
constexpr auto kReasons = std::to_array<ReasonInfo>({
    {"ATTRIBUTE_NOT_SET", Code::kInvalidArgument},
    {"INVALID_VALUE", Code::kInvalidArgument},
    {"TENSOR_NOT_FOUND", Code::kInvalidArgument},
    {"INVALID_GRAPH", Code::kInvalidArgument},
    {"SHAPE_MISMATCH", Code::kInvalidArgument},
    {"TYPE_MISMATCH", Code::kInvalidArgument},
    {"INVALID_BINDING", Code::kInvalidArgument},
    {"INDEX_OUT_OF_RANGE", Code::kInvalidArgument},
    {"NO_KERNEL", Code::kUnimplemented},
    {"UNSUPPORTED", Code::kUnimplemented},
    {"LIMIT_EXCEEDED", Code::kResourceExhausted},
    {"OUT_OF_MEMORY", Code::kResourceExhausted},
    {"OVERLOADED", Code::kResourceExhausted},
    {"GRAPH_NOT_FOUND", Code::kNotFound},
    {"LEASE_NOT_FOUND", Code::kNotFound},
    {"RESIDENT_TENSOR_NOT_FOUND", Code::kNotFound},
    {"BOUND_PLAN_NOT_FOUND", Code::kNotFound},
    {"MODEL_NOT_FOUND", Code::kNotFound},
    {"BOUND_PLAN_INVALIDATED", Code::kFailedPrecondition},
    {"PREVIOUS_CALL_FAILED", Code::kFailedPrecondition},
    {"MODEL_NOT_LOADED", Code::kFailedPrecondition},
    {"LOGITS_NOT_FINITE", Code::kFailedPrecondition},
    {"PERMISSION_DENIED", Code::kPermissionDenied},
    {"SHUTTING_DOWN", Code::kUnavailable},
    {"DEVICE_LOST", Code::kUnavailable},
    {"TLS_HANDSHAKE_FAILED", Code::kUnauthenticated},
});
static_assert(kReasons.size() == static_cast<size_t>(Reason::kTlsHandshakeFailed) + 1);

// Never splits a UTF-8 sequence, which would make the text unfit for a Protobuf string.
std::string Clipped(std::string text, size_t max_bytes) {
  if (text.size() <= max_bytes) return text;
  size_t size = max_bytes;
  while (size > 0 && (static_cast<uint8_t>(text[size]) & 0xC0) == 0x80) --size;
  text.resize(size);
  return text + "...";
}

v1::Error PayloadOf(const absl::Status& status) {
  v1::Error payload;
  const std::optional<absl::Cord> bytes = status.GetPayload(kPayloadUrl);
  if (bytes && !payload.ParseFromString(*bytes)) payload.Clear();
  return payload;
}

void AddDetail(std::string_view url, const google::protobuf::Message& detail, v1::RpcStatus& rpc) {
  google::protobuf::Any& any = *rpc.add_details();
  any.set_type_url(url);
  any.set_value(detail.SerializeAsString());
}

}  // namespace

std::string_view NameOf(Reason reason) { return kReasons[static_cast<size_t>(reason)].name; }

absl::Status ToStatus(std::span<const Fault> faults) {
  if (faults.empty()) return absl::OkStatus();
  v1::Error error;
  error.set_code(static_cast<int>(kReasons[static_cast<size_t>(faults.front().reason)].code));
  for (const Fault& fault : faults) {
    v1::Fault& proto = *error.add_faults();
    proto.set_reason(NameOf(fault.reason));
    proto.set_field(Clipped(fault.field, kMaxFieldBytes));
    proto.set_message(Clipped(fault.message, kMaxMessageBytes));
    absl::StrAppend(error.mutable_message(), error.faults_size() > 1 ? "\n" : "", proto.message());
  }
  return FromErrorProto(error);
}

absl::Status Refuse(Reason reason, std::string field, std::string message) {
  const Fault fault = {reason, std::move(field), std::move(message)};
  return ToStatus({&fault, 1});
}

std::vector<Fault> FaultsOf(const absl::Status& status) {
  const v1::Error payload = PayloadOf(status);
  std::vector<Fault> faults;
  for (const v1::Fault& fault : payload.faults()) {
    // A newer server may give a reason that we do not know.
    const auto* known = std::ranges::find(kReasons, fault.reason(), &ReasonInfo::name);
    if (known == kReasons.end()) continue;
    faults.push_back(
        {static_cast<Reason>(known - kReasons.begin()), fault.field(), fault.message()});
  }
  return faults;
}

absl::Status MarkRunBegan(absl::Status status) {
  v1::Error payload = PayloadOf(status);
  payload.set_run_began(true);
  status.SetPayload(kPayloadUrl, payload.SerializeAsCord());
  return status;
}

bool RunBegan(const absl::Status& status) { return PayloadOf(status).run_began(); }

absl::Status WithRetryAfter(absl::Status status, std::chrono::milliseconds wait) {
  v1::Error payload = PayloadOf(status);
  payload.set_retry_after_ms(wait.count());
  status.SetPayload(kPayloadUrl, payload.SerializeAsCord());
  return status;
}

std::optional<std::chrono::milliseconds> RetryAfter(const absl::Status& status) {
  const v1::Error payload = PayloadOf(status);
  if (!payload.has_retry_after_ms()) return std::nullopt;
  return std::chrono::milliseconds(payload.retry_after_ms());
}

v1::Error ToErrorProto(const absl::Status& status) {
  v1::Error error = PayloadOf(status);
  error.set_code(status.raw_code());
  error.set_message(status.message());
  return error;
}

absl::Status FromErrorProto(const v1::Error& error) {
  absl::Status status(static_cast<Code>(error.code()), error.message());
  if (error.faults().empty() && !error.run_began() && !error.has_retry_after_ms()) return status;
  v1::Error payload = error;
  payload.clear_code();
  payload.clear_message();
  status.SetPayload(kPayloadUrl, payload.SerializeAsCord());
  return status;
}

std::string ToRpcMessage(const absl::Status& status) {
  return Clipped(std::string(status.message()), kMaxRpcMessageBytes);
}

std::string ToRpcDetails(const absl::Status& status) {
  const v1::Error payload = PayloadOf(status);
  v1::RpcStatus rpc;
  rpc.set_code(status.raw_code());
  rpc.set_message(ToRpcMessage(status));

  v1::RpcErrorInfo info;
  info.set_reason(payload.faults().empty() ? absl::StatusCodeToString(status.code())
                                           : payload.faults(0).reason());
  info.set_domain(kDomain);
  (*info.mutable_metadata())[kRunBeganKey] = payload.run_began() ? "true" : "false";
  AddDetail(kErrorInfoUrl, info, rpc);

  v1::RpcBadRequest request;
  for (const v1::Fault& fault : payload.faults()) {
    if (request.ByteSizeLong() + fault.ByteSizeLong() > kMaxRpcViolationBytes) break;
    v1::RpcBadRequest::FieldViolation& violation = *request.add_field_violations();
    violation.set_field(fault.field());
    violation.set_description(fault.message());
    violation.set_reason(fault.reason());
  }
  if (!request.field_violations().empty()) AddDetail(kBadRequestUrl, request, rpc);
  return rpc.SerializeAsString();
}

absl::Status FromRpcDetails(int code, std::string_view message, std::string_view details) {
  v1::Error error;
  error.set_code(code);
  error.set_message(message);
  v1::RpcStatus rpc;
  if (!rpc.ParseFromString(details)) return FromErrorProto(error);
  for (const google::protobuf::Any& any : rpc.details()) {
    v1::RpcErrorInfo info;
    v1::RpcBadRequest request;
    if (any.type_url() == kErrorInfoUrl && info.ParseFromString(any.value())) {
      const auto run_began = info.metadata().find(kRunBeganKey);
      error.set_run_began(run_began != info.metadata().end() && run_began->second == "true");
    } else if (any.type_url() == kBadRequestUrl && request.ParseFromString(any.value())) {
      for (const v1::RpcBadRequest::FieldViolation& violation : request.field_violations()) {
        v1::Fault& fault = *error.add_faults();
        fault.set_reason(violation.reason());
        fault.set_field(violation.field());
        fault.set_message(violation.description());
      }
    }
  }
  return FromErrorProto(error);
}

std::string Quoted(std::string_view text) {
  const std::string head(text.substr(0, kMaxQuotedBytes + 1));
  return absl::StrCat("\"", absl::Utf8SafeCEscape(Clipped(head, kMaxQuotedBytes)), "\"");
}

}  // namespace kernelwire
