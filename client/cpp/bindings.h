#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "client/cpp/host_tensor.h"
#include "client/cpp/resident_tensor.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {

// A tensor of a graph, by name or by uid.
using TensorKey = std::variant<std::string, int64_t>;

// What one call ties the graph's tensors to. The server checks it.
class Bindings {
 public:
  // An input that travels with the call.
  Bindings& Add(const TensorKey& key, const HostTensor& data);
  // An input is read from it and an output is written to it. It must live until the call ends.
  Bindings& Add(const TensorKey& key, const ResidentTensor& tensor);
  Bindings& Add(const TensorKey& key, ResidentTensor&& tensor) = delete;
  Bindings& Add(const TensorKey& key, v1::TensorView view);

  // A run-time value, which the server converts to the tensor's type.
  Bindings& AddFloat(const TensorKey& key, double value);
  Bindings& AddInteger(const TensorKey& key, int64_t value);
  Bindings& AddBool(const TensorKey& key, bool value);

  // The size of a named dimension that no binding settles.
  Bindings& SetSize(std::string_view dim_name, int64_t size);

  // Asks the server where the call's time went.
  Bindings& ReturnTimings();

 private:
  friend class LanguageModel;
  friend class Plan;

  v1::Binding& NewBinding(const TensorKey& key);

  v1::ExecuteRequest request_;  // Without its plan.
};

// What one call returns.
struct Result {
  static Result FromProto(const v1::ExecuteResponse& response);

  // Those that were not bound to resident tensors: by name, or by uid if they have none.
  std::map<TensorKey, HostTensor> outputs;
  // Whether the call found its plan compiled.
  bool cache_hit = false;
  // Set if the call asked for them.
  std::optional<v1::Timings> timings;
};

}  // namespace kernelwire::client
