#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "google/protobuf/message_lite.h"
#include "grpcpp/grpcpp.h"
#include "server/engine/caller.h"
#include "server/engine/engine.h"
#include "server/rpc/auth/access.h"
#include "server/rpc/transport/raw_service.h"
#include "server/telemetry/call_recorder.h"

namespace kernelwire {

class Rpc;

// One method on one completion queue. It outlives its RPCs.
struct Route {
  using Factory = std::function<std::shared_ptr<Rpc>(const Route&)>;

  RawService& service;
  int method;
  grpc::ServerCompletionQueue& queue;
  Engine& engine;
  const Access& access;
  bool is_public;
  CallRecorder& recorder;
  Tally& tally;
  std::atomic<int64_t>& live_rpcs;
  std::stop_token not_serving;
  Factory create;
};

struct ServiceDefinition {
  const google::protobuf::ServiceDescriptor& descriptor;
  absl::flat_hash_map<std::string_view, Route::Factory> methods;  // All of them, by name.
  // Whether it also answers callers that fail authentication. Their requests are left unread.
  bool is_public = false;
};

// Every tag on a queue is one of these, which the thread that takes it runs and deletes.
using Event = absl::AnyInvocable<void(bool ok)>;

// One RPC. Every service's calls are authenticated here, and counted here when they end.
//
// It lives while an event or the engine refers to it. Its events and the engine's answers come on
// any thread, and may overlap.
class Rpc : public std::enable_shared_from_this<Rpc> {
 public:
  // Keeps one RPC waiting on `route` until the server shuts down.
  static void Listen(const Route& route);

  explicit Rpc(const Route& route);
  virtual ~Rpc();

 protected:
  using Clock = std::chrono::steady_clock;

  // Runs once the caller is known, and before anything has been read.
  virtual void Begin() = 0;

  // One read and one write may be under way at a time. Each keeps this RPC alive until its event.
  // The event of a read that is slow to parse runs on a compile thread.
  void Read(grpc::ByteBuffer& bytes, Event event);
  void Write(const grpc::ByteBuffer& bytes, Event event, grpc::WriteOptions options = {});
  // For what the last Read brought, which it refuses if that is beyond a limit.
  absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) const;
  // The bytes in flight that stand for its parsed form. Unless taken, they go at the next Read.
  Quota::Share TakeParsedBytes() { return screened_.ok() ? *std::move(screened_) : Quota::Share(); }
  // Counts a reply against --max_inflight_bytes, as Write and Reply do until theirs has left.
  Quota::Share Hold(const grpc::ByteBuffer& reply) const;
  // For a method with one request. Finishes the RPC if none comes.
  void ReadRequest(absl::AnyInvocable<void(grpc::ByteBuffer& request)> then);

  // Keeps `place` until the next read has ended.
  void HoldUntilRead(Quota::Share place) { read_place_ = std::move(place); }

  // This or Reply ends the RPC, while no write is under way.
  void Finish(const absl::Status& status);
  // `sent` is told false if the call was dead before a reply that is no error could leave.
  void Reply(const absl::StatusOr<grpc::ByteBuffer>& reply, Event sent = [](bool /*ok*/) {});

  // For a two-way stream, whose messages are calls of their own. Thread-safe.
  void CountStreamedCall(const absl::Status& status, Clock::time_point arrival);

  const Route& route() const { return route_; }
  // From Begin on.
  Caller caller() const;

 private:
  // A tag that keeps this RPC alive until it has run `event`.
  void* Then(Event event = [](bool /*ok*/) {});
  void OnArrival();

  const Route& route_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  grpc::ByteBuffer request_;
  std::stop_source cancellation_;

  std::optional<Clock::time_point> arrival_;
  bool is_authenticated_ = false;
  std::string tenant_;  // Empty for all strangers, which is no authenticated tenant's name.
  Clock::time_point deadline_ = Clock::time_point::max();
  Quota::Share stream_place_;
  Quota::Share read_place_;
  absl::StatusOr<Quota::Share> screened_ = Quota::Share();  // Of the last request read.
  std::optional<std::stop_callback<std::function<void()>>> on_revoked_;

  absl::Status status_;
  bool was_cancelled_ = false;
};

// Empties `bytes`. Payloads go on sharing gRPC's buffers.
absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message);
absl::StatusOr<grpc::ByteBuffer> Serialize(const google::protobuf::MessageLite& message);

}  // namespace kernelwire
