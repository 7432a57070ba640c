#pragma once

#include <span>
#include <vector>

#include "server/rpc/transport/rpc.h"

namespace kernelwire {

// The standard reflection service, in both its versions, describing itself and `services`.
// gRPC's own would answer callers that have not been authenticated, on a thread for each.
std::vector<ServiceDefinition> ReflectionServices(std::span<const ServiceDefinition> services);

}  // namespace kernelwire
