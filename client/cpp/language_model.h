#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "client/cpp/bindings.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

class Connection;

// A model that the server generates from, from Client::GetLanguageModel or
// Client::BindLanguageModel. Calls from any number of threads share its steps on the device.
// Thread-safe, and cheap to copy.
class LanguageModel {
 public:
  // Gets each message as it arrives, on the thread that called Generate. Returns whether to go on.
  using OnTokens = std::function<bool(const v1::GenerateResponse& message)>;

  const v1::GenerationInfo& info() const { return info_; }

  // Continues the request's prompt, and returns all the messages as one. The request need not name
  // the model.
  //
  // `on_tokens` and `stop` can cancel the call. That is no error: the result has the tokens so far,
  // and no finish reason. A call is repeated only if it fails before its first token, and the
  // client's call_timeout bounds all of it.
  absl::StatusOr<v1::GenerateResponse> Generate(v1::GenerateRequest request,
                                                const OnTokens& on_tokens = nullptr,
                                                const std::stop_token& stop = {}) const;

 private:
  friend class Client;
  struct Bound;

  static absl::StatusOr<LanguageModel> Bind(std::shared_ptr<Connection> connection,
                                            v1::BindRequest request, const Bindings& weights);
  LanguageModel(std::shared_ptr<Connection> connection, std::string_view name,
                v1::GenerationInfo info)
      : connection_(std::move(connection)), name_(name), info_(std::move(info)) {}

  std::shared_ptr<Connection> connection_;
  std::string name_;                    // Of a saved model.
  std::shared_ptr<const Bound> bound_;  // Null for a saved model.
  v1::GenerationInfo info_;
};

}  // namespace kernelwire::client
