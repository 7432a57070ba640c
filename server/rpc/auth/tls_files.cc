#include "server/rpc/auth/tls_files.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <functional>
#include <string_view>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/security/tls_credentials_options.h"
#include "server/rpc/auth/file_watcher.h"

namespace kernelwire {
namespace {

using Provider = grpc::experimental::InMemoryCertificateProvider;

template <auto kFree>
struct Freer {
  void operator()(auto* pointer) const { kFree(pointer); }
};
template <typename T, auto kFree>
using Owned = std::unique_ptr<T, Freer<kFree>>;
using Bio = Owned<BIO, BIO_free>;
using Certificate = Owned<X509, X509_free>;

struct PemFile {
  std::string_view flag;
  const std::string& path;
  const absl::StatusOr<std::string>& content;

  absl::StatusOr<Bio> Open() const {
    if (!content.ok()) {
      return absl::InvalidArgumentError(absl::StrCat("--", flag, "=", content.status().message()));
    }
    ERR_clear_error();
    return Bio(BIO_new_mem_buf(content->c_str(), -1));  // gRPC too reads up to the first NUL.
  }

  // With the cause of OpenSSL's last failure on this thread.
  absl::Status Refuse(std::string_view expected) const {
    const char* cause = ERR_reason_error_string(ERR_peek_error());
    return absl::InvalidArgumentError(absl::StrFormat("--%s=%s: expected %s (%s)", flag, path,
                                                      expected, cause ? cause : "unreadable"));
  }
};

int NeverPrompt(char* /*password*/, int /*size*/, int /*is_writing*/, void* /*context*/) {
  return -1;
}

// At least one, and none of them damaged or cut short.
absl::StatusOr<std::vector<Certificate>> ReadCertificates(const PemFile& file,
                                                          std::string_view expected) {
  ABSL_ASSIGN_OR_RETURN(const Bio pem, file.Open());
  std::vector<Certificate> certificates;
  while (X509* const next = PEM_read_bio_X509_AUX(pem.get(), nullptr, NeverPrompt, nullptr)) {
    certificates.emplace_back(next);
  }
  const bool is_at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  if (certificates.empty() || !is_at_end) return file.Refuse(expected);
  return certificates;
}

absl::Status SetIdentity(const PemFile& cert, const PemFile& key, Provider& provider) {
  constexpr std::string_view kChain = "a PEM certificate chain";
  const Owned<SSL_CTX, SSL_CTX_free> tls(SSL_CTX_new(TLS_server_method()));
  if (tls == nullptr) return absl::InternalError("OpenSSL cannot be set up");
  ABSL_ASSIGN_OR_RETURN(const std::vector<Certificate> chain, ReadCertificates(cert, kChain));
  ERR_clear_error();
  if (SSL_CTX_use_certificate(tls.get(), chain.front().get()) != 1) return cert.Refuse(kChain);
  for (size_t issuer = 1; issuer < chain.size(); ++issuer) {
    if (SSL_CTX_add1_chain_cert(tls.get(), chain[issuer].get()) != 1) return cert.Refuse(kChain);
  }

  ABSL_ASSIGN_OR_RETURN(const Bio pem, key.Open());
  const Owned<EVP_PKEY, EVP_PKEY_free> secret(
      PEM_read_bio_PrivateKey(pem.get(), nullptr, NeverPrompt, nullptr));
  if (secret == nullptr || X509_check_private_key(chain.front().get(), secret.get()) != 1) {
    return key.Refuse("the unencrypted PEM private key of --tls_cert");
  }
  return provider.UpdateIdentityKeyCertPair(
      std::vector<grpc::experimental::IdentityKeyOrSignerCertPair>{{*key.content, *cert.content}});
}

absl::Status SetAuthorities(const PemFile& client_ca, Provider& provider) {
  ABSL_RETURN_IF_ERROR(ReadCertificates(client_ca, "PEM certificates").status());
  return provider.UpdateRoot(*client_ca.content);
}

// Applies the files now, and again after each change.
absl::StatusOr<std::jthread> Follow(const std::vector<std::string>& paths,
                                    std::function<absl::Status(const FileContents&)> apply) {
  const FileContents contents = ReadFiles(paths);
  ABSL_RETURN_IF_ERROR(apply(contents));
  return WatchFiles(paths, contents,
                    [path = paths.front(), apply = std::move(apply)](const FileContents& changed) {
                      if (const absl::Status applied = apply(changed); applied.ok()) {
                        LOG(INFO) << "new connections use the new " << path;
                      } else {
                        LOG(ERROR) << applied.message() << "; the last good files stay in use";
                      }
                    });
}

}  // namespace

absl::StatusOr<TlsFiles> TlsFiles::Open(const std::string& cert, const std::string& key,
                                        const std::string& client_ca) {
  TlsFiles files;
  const auto provider = std::make_shared<Provider>();
  const auto set_identity = [=](const FileContents& contents) {
    return SetIdentity({"tls_cert", cert, contents[0]}, {"tls_key", key, contents[1]}, *provider);
  };
  ABSL_ASSIGN_OR_RETURN(files.watchers.emplace_back(), Follow({cert, key}, set_identity));
  auto options = grpc::experimental::TlsServerCredentialsOptions::Create(provider);
  ABSL_RETURN_IF_ERROR(options.status());

  if (!client_ca.empty()) {
    const auto set_authorities = [=](const FileContents& contents) {
      return SetAuthorities({"tls_client_ca", client_ca, contents[0]}, *provider);
    };
    ABSL_ASSIGN_OR_RETURN(files.watchers.emplace_back(), Follow({client_ca}, set_authorities));
    options->set_root_certificate_provider(provider);
    options->set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  files.credentials = grpc::experimental::TlsServerCredentials(*options);
  return files;
}

}  // namespace kernelwire
