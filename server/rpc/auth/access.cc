#include "server/rpc/auth/access.h"

#include <iterator>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "grpc/grpc_security_constants.h"

namespace kernelwire {
namespace {

constexpr std::string_view kScheme = "Bearer ";

absl::StatusOr<TlsFiles> TlsFilesFor(const Access::Options& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls_cert and --tls_key need each other");
  }
  if (options.tls_cert.empty()) {
    if (options.tls_client_ca.empty())
      return TlsFiles{.credentials = grpc::InsecureServerCredentials()};
    return absl::InvalidArgumentError("--tls_client_ca needs --tls_cert and --tls_key");
  }
  return TlsFiles::Open(options.tls_cert, options.tls_key, options.tls_client_ca);
}

absl::StatusOr<Identity> BearerOf(std::string_view authorization, const TokenFile& tokens) {
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError("expected `authorization: Bearer TOKEN`");
  }
  std::optional<Identity> identity =
      tokens.Find(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  if (!identity) return absl::UnauthenticatedError("the token is not one of this server's");
  return *std::move(identity);
}

// The handshake has verified the certificate.
absl::StatusOr<Identity> SubjectOf(const grpc::AuthContext& peer) {
  for (const char* property : {GRPC_X509_CN_PROPERTY_NAME, GRPC_X509_SAN_PROPERTY_NAME}) {
    const std::vector<grpc::string_ref> names = peer.FindPropertyValues(property);
    if (!names.empty() && !names[0].empty()) {
      return Identity{.tenant = {names[0].begin(), names[0].end()}};
    }
  }
  return absl::UnauthenticatedError(
      "the client's certificate names no tenant: it has no common or alternative name");
}

}  // namespace

absl::StatusOr<Access> Access::Create(const Options& options) {
  Access access;
  ABSL_ASSIGN_OR_RETURN(access.tls_, TlsFilesFor(options));
  access.has_client_certificates_ = !options.tls_client_ca.empty();
  if (!options.token_file.empty()) {
    ABSL_ASSIGN_OR_RETURN(access.tokens_, TokenFile::Open(options.token_file));
  }
  return access;
}

absl::StatusOr<Identity> Access::Identify(const grpc::ServerContext& context) const {
  if (tokens_ != nullptr) {
    const auto [first, last] = context.client_metadata().equal_range("authorization");
    if (std::distance(first, last) > 1) {
      return absl::UnauthenticatedError("the request has more than one `authorization`");
    }
    if (first != last) return BearerOf({first->second.data(), first->second.size()}, *tokens_);
  }
  if (has_client_certificates_) return SubjectOf(*context.auth_context());
  if (tokens_ == nullptr) return Identity();
  return absl::UnauthenticatedError("this server needs a token: `authorization: Bearer TOKEN`");
}

}  // namespace kernelwire
