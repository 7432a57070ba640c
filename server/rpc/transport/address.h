#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace kernelwire {

// A host and port to listen on.
struct Address {
  // From "HOST:PORT".
  static std::optional<Address> Parse(std::string_view text);

  bool IsLoopback() const;
  std::string ToString() const;
  absl::Status CannotListenError() const;

  std::string host;  // An IPv6 address is in brackets.
  int port = 0;      // 0 picks one.
};

}  // namespace kernelwire
