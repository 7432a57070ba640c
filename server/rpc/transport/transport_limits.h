#pragma once

#include "google/protobuf/descriptor.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/engine/engine.h"

// What bounds a request before the engine sees it.

namespace kernelwire {

// Bounds what gRPC itself holds: its buffers, its streams, and calls that we have not taken yet.
void ApplyLimits(const Limits& limits, grpc::ServerBuilder& builder);

// Whether it may pass a limit or be slow to parse. Most requests are too small for either.
bool NeedsScreening(const grpc::ByteBuffer& request, const Limits& limits);

// Checks a request's size and fields against the limits. `then` runs where parsing it holds up
// nobody else: at once, or on a compile thread. `request` must last until then. It gets the room
// for what parsing will allocate, to keep for as long as the parsed request.
void Screen(Engine& engine, const Caller& caller, const google::protobuf::MethodDescriptor& method,
            grpc::ByteBuffer& request, Done<Quota::Share> then);

}  // namespace kernelwire
