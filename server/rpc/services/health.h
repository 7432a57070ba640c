#pragma once

#include "server/rpc/transport/rpc.h"

namespace kernelwire {

// The standard health service. gRPC's own implementation starts threads that take over polling the
// sockets, which costs every call two more wake-ups, and reflection cannot describe it.
ServiceDefinition HealthService();

}  // namespace kernelwire
