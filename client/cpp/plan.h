#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/bindings.h"
#include "client/cpp/internal/remote_handle.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

class Accesses;

// A graph that the server has compiled, from Client::Compile, or a saved model, from
// Client::GetModel. It keeps the graph, so it still works after the server has forgotten it.
// Sampling and dropout for which the graph has no seed get a fresh one in every call.
// Thread-safe, and cheap to copy.
class Plan {
 public:
  const std::string& graph_id() const { return compiled().graph_id(); }
  // The resolved inputs and outputs, and the explanation.
  const v1::CompileResponse& compiled() const { return source_->compiled; }

  absl::StatusOr<Result> Execute(Bindings bindings) const;

  // A plan with these resident tensors fixed, besides those that this one has, so that its calls
  // bind only the rest. It does not own them: releasing one invalidates it. The server frees it
  // when its last copy is destroyed. A saved model cannot be bound.
  absl::StatusOr<Plan> Bind(const Bindings& resident) const;

 private:
  friend class Client;
  friend class Stream;

  struct Source {
    std::shared_ptr<Connection> connection;
    v1::CompileRequest request;  // With the graph, or the name of the model.
    v1::CompileResponse compiled;
    std::set<TensorKey> written;  // The outputs and the updated inputs, by uid and by name.
  };
  struct Bound {
    RemoteHandle handle;
    google::protobuf::RepeatedPtrField<v1::Binding> bindings;
    std::shared_ptr<const Accesses> accesses;
  };

  static absl::StatusOr<Plan> Compile(std::shared_ptr<Connection> connection,
                                      v1::CompileRequest request);
  explicit Plan(std::shared_ptr<const Source> source) : source_(std::move(source)) {}

  // A request that names this plan by an id or a name.
  v1::ExecuteRequest NewRequest(Bindings bindings) const;
  // Those of a call with these bindings, besides the fixed ones.
  Accesses AccessesOf(const google::protobuf::RepeatedPtrField<v1::Binding>& bindings) const;

  std::shared_ptr<const Source> source_;
  std::shared_ptr<const Bound> bound_;  // Null unless it came from Bind.
};

}  // namespace kernelwire::client
