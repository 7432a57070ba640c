#pragma once

#include <functional>

#include "server/engine/caller.h"
#include "server/rpc/rpc.h"

namespace kernelwire {

using UnaryHandler = std::function<void(const Route& route, const Caller& caller,
                                        grpc::ByteBuffer& request, Done<grpc::ByteBuffer> reply)>;

Route::Factory UnaryFactory(UnaryHandler handler);

}  // namespace kernelwire
