#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/base/log_severity.h"
#include "absl/status/statusor.h"
#include "server/app/lifecycle.h"
#include "server/device/device.h"
#include "server/engine/engine.h"
#include "server/rpc/server.h"
#include "server/rpc/transport/address.h"

// The command line of kernelwire-server. An error says which flag is wrong and what it expects.

namespace kernelwire {

// Comes before the others. Exits on --help, on --version and on a flag that it cannot parse.
absl::Status ParseFlags(int argc, char** argv);

absl::LogSeverity LogLevelFromFlags();
absl::StatusOr<std::optional<Address>> MetricsAddressFromFlags();
absl::StatusOr<Server::Options> ServerOptionsFromFlags();
absl::StatusOr<std::unique_ptr<Device>> OpenDeviceFromFlags();
absl::StatusOr<Engine::Options> EngineOptionsFromFlags(const DeviceInfo& device);
ShutdownTimes ShutdownTimesFromFlags();

}  // namespace kernelwire
