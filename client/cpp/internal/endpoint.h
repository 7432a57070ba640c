#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cpp/options.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/channel_arguments.h"

namespace kernelwire::client {

// Where a server is, and how each side proves who it is.
class Endpoint {
 public:
  // Reads the files that the options name. No error holds the token.
  static absl::StatusOr<Endpoint> Create(std::string_view address, const ClientOptions& options);

  // Each channel has a socket of its own.
  std::shared_ptr<grpc::Channel> OpenChannel() const { return OpenChannel(credentials_); }
  std::shared_ptr<grpc::Channel> OpenChannel(
      const std::shared_ptr<grpc::ChannelCredentials>& credentials) const;
  void Authorize(grpc::ClientContext& context) const;

 private:
  Endpoint() = default;

  std::string address_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  grpc::ChannelArguments arguments_;
  std::string authorization_;  // Empty without a token.
};

}  // namespace kernelwire::client
