#pragma once

#include <memory>
#include <string>

#include "server/rpc/transport/rpc.h"

namespace kernelwire {

class GatewayState;

// The token-level protocol of the gateway `smg`, for one saved model. See GatewayState for which.
ServiceDefinition GatewayService(std::string model_name);

// In gateway_generate_rpc.cc.
std::shared_ptr<Rpc> NewGatewayGenerateRpc(const Route& route, std::shared_ptr<GatewayState> state);

}  // namespace kernelwire
