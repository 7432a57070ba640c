#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "google/protobuf/message_lite.h"
#include "grpcpp/grpcpp.h"
#include "server/engine/caller.h"
#include "server/engine/engine.h"
#include "server/rpc/raw_service.h"

namespace kernelwire {

class Rpc;

// One method on one completion queue. It outlives its RPCs.
struct Route {
  using Factory = std::function<std::shared_ptr<Rpc>(const Route&)>;

  RawService& service;
  int method;
  grpc::ServerCompletionQueue& queue;
  Engine& engine;
  std::atomic<int64_t>& live_rpcs;
  std::stop_token not_serving;
  Factory create;
};

struct ServiceDefinition {
  const google::protobuf::ServiceDescriptor& descriptor;
  absl::flat_hash_map<std::string_view, Route::Factory> methods;  // All of them, by name.
};

// Every tag on a queue is one of these, which the thread that takes it runs and deletes.
using Event = absl::AnyInvocable<void(bool ok)>;

// One RPC, which lives while an event or the engine refers to it. Its events all run on the thread
// of its queue, but the engine answers on any thread.
class Rpc : public std::enable_shared_from_this<Rpc> {
 public:
  // Keeps one RPC waiting on `route` until the server shuts down.
  static void Listen(const Route& route);

  explicit Rpc(const Route& route);
  virtual ~Rpc();

 protected:
  // Asks gRPC for the next call of the method.
  virtual void Accept(void* tag) = 0;
  virtual void Begin() = 0;

  // A tag that keeps this RPC alive until it has run `event`.
  void* Then(Event event = [](bool /*ok*/) {});

  const Route& route() const { return route_; }
  grpc::ServerContext& context() { return context_; }
  Caller caller() const { return {.cancelled = cancellation_.get_token()}; }

 private:
  const Route& route_;
  grpc::ServerContext context_;
  std::stop_source cancellation_;
};

// Empties `bytes`. Payloads go on sharing gRPC's buffers.
absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message);
absl::StatusOr<grpc::ByteBuffer> Serialize(const google::protobuf::MessageLite& message);
grpc::Status ToGrpc(const absl::Status& status);

}  // namespace kernelwire
