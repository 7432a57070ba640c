#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/grpcpp.h"
#include "server/rpc/auth/tls_files.h"
#include "server/rpc/auth/token_file.h"

namespace kernelwire {

// Who may connect, and which tenant each request comes from. Thread-safe.
class Access {
 public:
  // Paths of files, each empty if it is not used. Changes to the files take effect within seconds.
  struct Options {
    std::string tls_cert;
    std::string tls_key;
    std::string tls_client_ca;
    std::string token_file;

    bool authenticates() const { return !tls_client_ca.empty() || !token_file.empty(); }
  };

  // An error names the flag whose file is at fault.
  static absl::StatusOr<Access> Create(const Options& options);

  const std::shared_ptr<grpc::ServerCredentials>& credentials() const { return tls_.credentials; }

  // The tenant that the request's token names, or without a token, its client's certificate.
  // A server that authenticates nobody has one tenant, whose name is empty.
  absl::StatusOr<Identity> Identify(const grpc::ServerContext& context) const;

 private:
  Access() = default;

  TlsFiles tls_;
  bool has_client_certificates_ = false;
  std::unique_ptr<TokenFile> tokens_;  // May be null.
};

}  // namespace kernelwire
