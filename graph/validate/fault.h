#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "kernelwire/v1/error.pb.h"

namespace kernelwire {

// Why a request was refused. Programs match on the names, so they never change.
enum class Reason : uint8_t {
  // INVALID_ARGUMENT
  kAttributeNotSet,
  kInvalidValue,
  kTensorNotFound,
  kInvalidGraph,
  kShapeMismatch,
  kTypeMismatch,
  kInvalidBinding,
  kIndexOutOfRange,
  // UNIMPLEMENTED
  kNoKernel,
  kUnsupported,
  // RESOURCE_EXHAUSTED
  kLimitExceeded,
  kOutOfMemory,
  kOverloaded,
  // NOT_FOUND
  kGraphNotFound,
  kLeaseNotFound,
  kResidentTensorNotFound,
  kBoundPlanNotFound,
  kModelNotFound,
  // FAILED_PRECONDITION
  kBoundPlanInvalidated,
  kPreviousCallFailed,
  kModelNotLoaded,
  kLogitsNotFinite,
  // PERMISSION_DENIED
  kPermissionDenied,
  // UNAVAILABLE
  kShuttingDown,
  kDeviceLost,
  // UNAUTHENTICATED, from the client itself
  kTlsHandshakeFailed,
};

// "ATTRIBUTE_NOT_SET".
std::string_view NameOf(Reason reason);

struct Fault {
  Reason reason;
  std::string field;    // Its path in the request or graph: "nodes[2].matmul.b".
  std::string message;  // Stands alone: `nodes[2] "project": matmul inner dimensions differ: ...`.
};

// An error with the code of the first fault's reason and one line of message per fault, which
// carries the faults. OK if there are none.
absl::Status ToStatus(std::span<const Fault> faults);
absl::Status Refuse(Reason reason, std::string field, std::string message);

// The faults that `status` carries, if it came from one of the above.
std::vector<Fault> FaultsOf(const absl::Status& status);

// Records on an error that the call had begun to run, so what it was to write may have changed.
absl::Status MarkRunBegan(absl::Status status);
bool RunBegan(const absl::Status& status);

// Records on a refusal that waiting can cure how long to wait before repeating the call.
absl::Status WithRetryAfter(absl::Status status, std::chrono::milliseconds wait);
std::optional<std::chrono::milliseconds> RetryAfter(const absl::Status& status);

// An error as a stream reports it, and back. Nothing above is lost on the way.
v1::Error ToErrorProto(const absl::Status& status);
absl::Status FromErrorProto(const v1::Error& error);

// The message and the serialized google.rpc.Status of a failed RPC. They travel as metadata, of
// which stock clients take 8 KiB, so a long list of faults is cut short.
std::string ToRpcMessage(const absl::Status& status);
std::string ToRpcDetails(const absl::Status& status);
// `code` is a gRPC status code. Details that are absent or not ours are ignored.
absl::Status FromRpcDetails(int code, std::string_view message, std::string_view details);

// Text from a request, made fit for a message: in quotes, escaped, and cut short if it is long.
std::string Quoted(std::string_view text);

}  // namespace kernelwire
