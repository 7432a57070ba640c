#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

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
  // RESOURCE_EXHAUSTED
  kLimitExceeded,
  kOutOfMemory,
  kOverloaded,
  // NOT_FOUND
  kGraphNotFound,
  kLeaseNotFound,
  kResidentTensorNotFound,
  kBoundPlanNotFound,
  // FAILED_PRECONDITION
  kBoundPlanInvalidated,
  kPreviousCallFailed,
  // UNAVAILABLE
  kShuttingDown,
  kDeviceLost,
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

}  // namespace kernelwire
