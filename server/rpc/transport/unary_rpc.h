#pragma once

#include <functional>

#include "server/engine/caller.h"
#include "server/rpc/transport/rpc.h"

namespace kernelwire {

using UnaryHandler = std::function<void(const Route& route, const Caller& caller,
                                        grpc::ByteBuffer& request, Done<grpc::ByteBuffer> reply)>;

// For a method that is answered however busy the server is.
Route::Factory UnaryFactory(UnaryHandler handler);
// For one that the engine admits as a call. Where that has no room, the request is never read.
Route::Factory UnaryCallFactory(UnaryHandler handler);

// For one whose `answer(route, caller, request)` returns the response at once, or an error.
template <typename Request, typename Answer>
Route::Factory ImmediateFactory(Answer answer) {
  return UnaryFactory([answer](const Route& route, const Caller& caller, grpc::ByteBuffer& bytes,
                               Done<grpc::ByteBuffer> reply) {
    Request request;
    if (absl::Status parsed = Parse(bytes, request); !parsed.ok()) return reply(parsed);
    const auto response = answer(route, caller, request);
    reply(response.ok() ? Serialize(*response) : response.status());
  });
}

}  // namespace kernelwire
