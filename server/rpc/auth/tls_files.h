#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"

namespace kernelwire {

// The server's TLS credentials, which follow changes to their files. Files that cannot be used are
// logged and never reach gRPC, which would take them and then fail every handshake.
struct TlsFiles {
  // `client_ca` may be empty. An error names the flag whose file is at fault.
  static absl::StatusOr<TlsFiles> Open(const std::string& cert, const std::string& key,
                                       const std::string& client_ca);

  std::shared_ptr<grpc::ServerCredentials> credentials;
  std::vector<std::jthread> watchers;
};

}  // namespace kernelwire
