#include "client/cpp/internal/endpoint.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cpp/internal/fork.h"
#include "formats/errors.h"
#include "formats/graphs/text.h"
#include "grpcpp/create_channel.h"
#include "openssl/err.h"
#include "openssl/pem.h"
#include "openssl/x509.h"

namespace kernelwire::client {
namespace {

// With these off, the thread that waits for a reply reads the socket, instead of being woken by
// one of gRPC's threads.
constexpr char kInlineIoExperiments[] =
    "-event_engine_client,-event_engine_listener,-event_engine_for_all_other_endpoints,"
    "-event_engine_dns";

// gRPC's own pauses between attempts to connect grow to two minutes.
constexpr int kFirstReconnectMs = 100;
constexpr int kLongestReconnectMs = 1000;

// A server's transport answers pings however long its calls take, so only a silent one is given up.
// It takes the first two to notice that, and the third for a repeated call to fail as well.
constexpr int kPingAfterMs = 10'000;
constexpr int kPingTimeoutMs = 15'000;
constexpr int kHandshakeTimeoutMs = 10'000;

// Goes by the spelling alone: what another name resolves to can change.
bool IsLoopback(std::string_view address) {
  if (address.starts_with("unix:") || address.starts_with("unix-abstract:")) return true;
  address = absl::StripPrefix(address, "dns:///");
  const std::string host(address.substr(0, address.rfind(':')));
  in_addr ipv4{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) {
    return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  return host == "localhost" || host == "[::1]";
}

absl::StatusOr<std::string> ReadText(std::string_view what, const std::string& path) {
  absl::StatusOr<std::string> text = ReadTextFile(path);
  if (text.ok()) return text;
  return Invalid("cannot read the ", what, " ", text.status().message());
}

// Empty for an empty path.
absl::StatusOr<std::string> ReadPem(std::string_view what, const std::string& path) {
  if (path.empty()) return "";
  ABSL_ASSIGN_OR_RETURN(std::string pem, ReadText(absl::StrCat("PEM ", what), path));
  if (absl::StrContains(pem, "-----BEGIN ")) return pem;
  return Invalid("the ", what, " ", path, " is not PEM");
}

// The first object in the text that `read` takes, or null. Nobody is asked for a passphrase.
template <typename T>
std::shared_ptr<T> ParsePem(const std::string& pem, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                            void (*destroy)(T*)) {
  const std::shared_ptr<BIO> input(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())),
                                   BIO_free);
  std::string passphrase;
  return {read(input.get(), nullptr, nullptr, passphrase.data()), destroy};
}

// gRPC would fail as if no server were there.
absl::Status CheckPems(const grpc::SslCredentialsOptions& pems, const TlsOptions& tls) {
  const absl::Cleanup clear_errors = [] { ERR_clear_error(); };
  if (!tls.ca_file.empty() && !ParsePem(pems.pem_root_certs, PEM_read_bio_X509_AUX, X509_free)) {
    return Invalid("the CA file ", tls.ca_file, " holds no whole certificate");
  }
  if (tls.cert_file.empty()) return absl::OkStatus();
  const auto cert = ParsePem(pems.pem_cert_chain, PEM_read_bio_X509_AUX, X509_free);
  if (!cert) return Invalid("the certificate file ", tls.cert_file, " holds no whole certificate");
  const auto key = ParsePem(pems.pem_private_key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) return Invalid("the key file ", tls.key_file, " holds no unencrypted private key");
  if (X509_check_private_key(cert.get(), key.get()) == 1) return absl::OkStatus();
  return Invalid("the key in ", tls.key_file, " does not match the certificate in ", tls.cert_file);
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsCredentials(const TlsOptions& tls) {
  if (tls.cert_file.empty() != tls.key_file.empty()) {
    return Invalid("mutual TLS needs both a certificate file and a key file");
  }
  grpc::SslCredentialsOptions pems;
  ABSL_ASSIGN_OR_RETURN(pems.pem_root_certs, ReadPem("CA file", tls.ca_file));
  ABSL_ASSIGN_OR_RETURN(pems.pem_cert_chain, ReadPem("certificate file", tls.cert_file));
  ABSL_ASSIGN_OR_RETURN(pems.pem_private_key, ReadPem("key file", tls.key_file));
  ABSL_RETURN_IF_ERROR(CheckPems(pems, tls));
  return grpc::SslCredentials(pems);
}

// Empty if there is none.
absl::StatusOr<std::string> FindToken(const ClientOptions& options) {
  std::string token = options.token;
  std::string source = "the token";
  if (!options.token_file.empty()) {
    if (!token.empty()) return Invalid("give a token or a token file, not both");
    ABSL_ASSIGN_OR_RETURN(token, ReadText("token file", options.token_file));
    source = "the token file " + options.token_file;
  } else if (token.empty()) {
    const char* variable = std::getenv("KERNELWIRE_TOKEN");
    if (variable == nullptr || *variable == '\0') return "";
    token = variable;
    source = "KERNELWIRE_TOKEN";
  }
  absl::StripAsciiWhitespace(&token);
  if (!token.empty() && std::ranges::all_of(token, absl::ascii_isgraph)) return token;
  return Invalid(source, " must be one word of printable ASCII");
}

}  // namespace

absl::StatusOr<Endpoint> Endpoint::Create(std::string_view address, const ClientOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckNotForked());
  ABSL_ASSIGN_OR_RETURN(const std::string token, FindToken(options));
  const bool is_loopback = IsLoopback(address);
  if (!token.empty() && !options.tls && !is_loopback && !options.allow_plaintext_token) {
    return Invalid("the token would travel to ", address,
                   " unencrypted: use TLS, or allow_plaintext_token");
  }
  if (options.low_latency) setenv("GRPC_EXPERIMENTS", kInlineIoExperiments, /*overwrite=*/0);

  Endpoint endpoint;
  endpoint.address_ = address;
  if (!token.empty()) endpoint.authorization_ = "Bearer " + token;
  grpc::ChannelArguments& arguments = endpoint.arguments_;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, kFirstReconnectMs);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kLongestReconnectMs);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kHandshakeTimeoutMs);  // Despite its name.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingAfterMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kPingTimeoutMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);  // No limit.
  // An HTTP proxy from the environment would take loopback traffic off this machine.
  if (is_loopback) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (options.tls) {
    ABSL_ASSIGN_OR_RETURN(endpoint.credentials_, TlsCredentials(*options.tls));
    const std::string& name = options.tls->server_name;
    if (!name.empty()) arguments.SetSslTargetNameOverride(name);
  } else {
    endpoint.credentials_ = grpc::InsecureChannelCredentials();
  }
  return endpoint;
}

std::shared_ptr<grpc::Channel> Endpoint::OpenChannel(
    const std::shared_ptr<grpc::ChannelCredentials>& credentials) const {
  return grpc::CreateCustomChannel(address_, credentials, arguments_);
}

void Endpoint::Authorize(grpc::ClientContext& context) const {
  if (!authorization_.empty()) context.AddMetadata("authorization", authorization_);
}

}  // namespace kernelwire::client
