#include "server/telemetry/call_recorder.h"

#include <string>
#include <vector>

#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

// Errors are the server's own faults, warnings concern its operator, and the rest its clients.
absl::LogSeverity SeverityOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInternal:
    case absl::StatusCode::kUnknown:
    case absl::StatusCode::kDataLoss:
      return absl::LogSeverity::kError;
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kUnavailable:
      return absl::LogSeverity::kWarning;
    default:
      return absl::LogSeverity::kInfo;
  }
}

}  // namespace

void CallRecorder::Record(Tally& tally, const absl::Status& status, std::string_view tenant,
                          const grpc::ServerContext& context) {
  const int code = static_cast<int>(status.code());
  tally.calls_by_code[code].fetch_add(1, std::memory_order_relaxed);
  if (status.ok() || absl::IsCancelled(status)) return;

  log_.Write(SeverityOf(status.code()), limits_by_code_[code], [&] {
    const std::vector<Fault> faults = FaultsOf(status);
    return Log::Fields{{"message", "call failed"},
                       {"method", std::string(tally.method.name())},
                       {"code", absl::StatusCodeToString(status.code())},
                       {"reason", std::string(faults.empty() ? "" : NameOf(faults[0].reason))},
                       {"tenant", std::string(tenant)},
                       {"peer", context.peer()},
                       {"error", std::string(status.message())}};
  });
}

}  // namespace kernelwire
