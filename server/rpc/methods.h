#pragma once

#include <memory>
#include <string_view>

#include "server/rpc/rpc.h"

namespace kernelwire {

// What serves the method of KernelService with this name.
Route::Factory FactoryFor(std::string_view method);

std::shared_ptr<Rpc> NewExecuteStreamRpc(const Route& route);
std::shared_ptr<Rpc> NewUploadRpc(const Route& route);
std::shared_ptr<Rpc> NewDownloadRpc(const Route& route);

}  // namespace kernelwire
