#pragma once

#include <memory>

#include "server/rpc/transport/rpc.h"

namespace kernelwire {

const google::protobuf::ServiceDescriptor& KernelServiceDescriptor();
ServiceDefinition KernelService();

// Its streams of one call.
std::shared_ptr<Rpc> NewGenerateRpc(const Route& route);
std::shared_ptr<Rpc> NewUploadRpc(const Route& route);
std::shared_ptr<Rpc> NewDownloadRpc(const Route& route);

}  // namespace kernelwire
