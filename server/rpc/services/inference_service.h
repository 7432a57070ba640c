#pragma once

#include "server/rpc/transport/rpc.h"

namespace kernelwire {

// The Open Inference Protocol, for the engine's saved models.
ServiceDefinition InferenceService();

}  // namespace kernelwire
