#include "client/cpp/internal/tls_mistakes.h"

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "grpcpp/security/credentials.h"
#include "kernelwire/v1/service.grpc.pb.h"

namespace kernelwire::client {
namespace {

constexpr absl::Duration kProbeTimeout = absl::Seconds(2);
constexpr std::string_view kNotConnected = "failed to connect";
constexpr std::string_view kNeedsCertificate =
    "the server needs a client certificate that it trusts";

bool Says(std::string_view failure, std::initializer_list<std::string_view> any_of) {
  return std::ranges::any_of(
      any_of, [&](std::string_view part) { return absl::StrContainsIgnoreCase(failure, part); });
}

// Whether the server closed a new connection, other than in the middle of a TLS handshake. That is
// all that a client sees of a server that expects TLS, or that turns down its certificate.
bool HungUp(std::string_view failure) {
  return Says(failure, {kNotConnected}) && !Says(failure, {"handshake"}) &&
         Says(failure, {"Socket closed", "Connection reset", "Broken pipe", "End of TCP"});
}

// The probe trusts any certificate, so it sends no token and no data.
bool SpeaksTls(const Endpoint& endpoint) {
  grpc::experimental::TlsChannelCredentialsOptions tls;
  tls.set_verify_server_certs(false);
  tls.set_check_call_host(false);
  tls.set_certificate_verifier(std::make_shared<grpc::experimental::NoOpCertificateVerifier>());
  v1::KernelService::Stub stub(endpoint.OpenChannel(grpc::experimental::TlsCredentials(tls)));
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + kProbeTimeout));
  v1::GetServerInfoResponse response;
  const grpc::Status status = stub.GetServerInfo(&context, {}, &response);
  return status.ok() || status.error_code() == grpc::UNAUTHENTICATED ||
         HungUp(status.error_message()) ||
         NamedTlsMistake(status.error_message()) == kNeedsCertificate;
}

}  // namespace

std::string_view NamedTlsMistake(std::string_view failure) {
  if (!Says(failure, {kNotConnected})) return "";
  if (Says(failure, {"wrong version number", "WRONG_VERSION_NUMBER"})) {
    return "the server does not speak TLS: connect without it";
  }
  if (Says(failure, {"certificate has expired", "certificate is not yet valid"})) {
    return "the server's certificate has expired, or is not valid yet";
  }
  if (Says(failure, {"certificate verify failed", "CERTIFICATE_VERIFY_FAILED"})) {
    return "the server's certificate is not signed by a trusted authority: give its CA file";
  }
  if (Says(failure, {"Hostname Verification", "is not in peer certificate"})) {
    return "the server's certificate is for another name: connect by that name, or give it as the "
           "server name";
  }
  const bool refuses_ours = Says(failure, {"alert"}) && Says(failure, {"certificate", "unknown"});
  return refuses_ours ? kNeedsCertificate : "";
}

std::string_view ProbeForTlsMistake(std::string_view failure, const Endpoint& endpoint,
                                    const ClientOptions& options) {
  if (!HungUp(failure)) return "";
  if (options.tls) return kNeedsCertificate;
  return SpeaksTls(endpoint) ? "the server expects TLS: connect with it" : "";
}

}  // namespace kernelwire::client
