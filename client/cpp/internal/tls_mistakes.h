#pragma once

// Tells a mistake in a client's TLS settings from a server that is down. gRPC reports both as
// UNAVAILABLE, and they differ only in its message, `failure`.

#include <string_view>

#include "client/cpp/internal/endpoint.h"
#include "client/cpp/options.h"

namespace kernelwire::client {

// The mistake that `failure` names, and its remedy. Empty if it names none.
std::string_view NamedTlsMistake(std::string_view failure);

// Likewise where a server hung up without a word. It may block, to try a handshake of its own.
std::string_view ProbeForTlsMistake(std::string_view failure, const Endpoint& endpoint,
                                    const ClientOptions& options);

}  // namespace kernelwire::client
