#include "server/rpc/transport/address.h"

#include <arpa/inet.h>

#include <cstdint>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace kernelwire {

std::optional<Address> Address::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == 0 || colon == std::string_view::npos) return std::nullopt;
  Address address{.host = std::string(text.substr(0, colon))};
  if (!absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > UINT16_MAX) {
    return std::nullopt;
  }
  // The name has two addresses, and gRPC would be content with either if the other were taken.
  if (address.host == "localhost") address.host = "127.0.0.1";
  return address;
}

bool Address::IsLoopback() const {
  in_addr address{};
  return host == "[::1]" || (inet_pton(AF_INET, host.c_str(), &address) == 1 &&
                             ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET);
}

std::string Address::ToString() const { return absl::StrCat(host, ":", port); }

absl::Status Address::CannotListenError() const {
  return absl::UnavailableError(absl::StrCat(
      "cannot listen on ", ToString(), ": the port is taken, or the address is not this host's"));
}

}  // namespace kernelwire
