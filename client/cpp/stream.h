#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "client/cpp/bindings.h"
#include "client/cpp/plan.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

struct SendOptions {
  // If the call before it on this stream failed, this one fails too and writes nothing.
  bool depends_on_previous = false;
};

// Calls that are pipelined and answered in order, from Client::OpenStream. The cheapest way to make
// many small calls. For one thread at a time, which does the stream's I/O. Destroying it waits for
// the calls that write resident tensors, and cancels the others.
//
// A call that a busy server refuses is repeated after the pause that the server asks for, unless a
// later call has been sent, since that would break the order. Further calls wait for that pause.
class Stream {
 public:
  Stream(Stream&& other) noexcept;
  Stream& operator=(Stream&& other) noexcept;
  ~Stream();

  // Waits until the previous call has left, and collects replies meanwhile, so any number of calls
  // may be sent before the first is received. It also waits for the earlier work that the call must
  // follow and could overtake, such as this thread's call on another stream that writes its input.
  // After an error, the call has not been sent.
  absl::Status Send(const Plan& plan, Bindings bindings, const SendOptions& options = {});
  // Sends a call that is in its wire form already, as it is.
  absl::Status Send(v1::ExecuteRequest call, const SendOptions& options = {});

  // Waits for the outcome of the oldest pending call. The stream outlives a failed call. If the
  // stream itself fails or times out, the calls without a reply all get that error.
  absl::StatusOr<Result> Receive();

  // The calls that were sent and not yet received.
  int64_t pending() const;

 private:
  friend class Client;
  class Rpc;

  explicit Stream(std::shared_ptr<Connection> connection);

  std::shared_ptr<Rpc> rpc_;
};

}  // namespace kernelwire::client
