#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "client/cli/load/tally.h"
#include "client/cli/load/workload.h"
#include "client/cpp/internal/transport.h"

namespace kernelwire::cli::load {

struct Call {
  size_t workload = 0;
  const Workload::Variant* variant = nullptr;
  Clock::time_point planned;
  Clock::time_point deadline;
  std::optional<Clock::time_point> cancel_at;  // Not for a call on a stream.
  bool is_checked = false;
  uint64_t seed = 0;  // Of a prompt.
};

// What a call to Generate has received.
struct Output {
  int64_t tokens = 0;
  Clock::time_point first_at;
  Clock::time_point last_at;
};

// One connection to the server.
struct Channel {
  client::Stub& stub;
  client::Transport& transport;  // Gives each RPC its credentials and its route.
};

// Carries calls over one connection, and never repeats one. Thread-safe, and never blocks.
class Sender {
 public:
  // Runs once for each call, by its deadline at the latest, on the sender's own thread. It may
  // call Send.
  using Done =
      std::function<void(const Call&, const absl::Status&, const v1::ExecuteResponse& response)>;

  // Every call must have ended.
  virtual ~Sender() = default;

  virtual void Send(const Call& call) = 0;
  // Cancels the calls that have not ended, and all later ones.
  virtual void Close() = 0;
};

std::unique_ptr<Sender> NewUnarySender(Channel channel, Sender::Done done);
// When a call passes its deadline, the others on its stream fail too, and a new stream is opened.
std::unique_ptr<Sender> NewStreamSender(Channel channel, int streams, Sender::Done done);

// Runs for each message with tokens, on the sender's own thread.
using OnTokens = std::function<void(const Call&, const Output& before,
                                    const v1::GenerateResponse& message, Clock::time_point now)>;
// `done` gets an empty response, and DATA_LOSS for an output of the wrong length.
std::unique_ptr<Sender> NewGenerateSender(Channel channel, const Prompts& prompts,
                                          OnTokens on_tokens, Sender::Done done);

// gRPC takes no other clock than the system's.
inline std::chrono::system_clock::time_point ToSystemTime(Clock::time_point time) {
  return std::chrono::system_clock::now() + (time - Clock::now());
}

inline absl::Status ToStatus(int code, std::string_view message) {
  return {static_cast<absl::StatusCode>(code), message};
}

}  // namespace kernelwire::cli::load
