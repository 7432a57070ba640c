#pragma once

#include <map>
#include <span>
#include <vector>

#include "graph/ir/graph.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::cli {

// The tensors that a call binds: those of a graph, or those that a server lists for a saved model.
class Signature {
 public:
  // Keeps the graph's ids.
  explicit Signature(const Graph& graph);
  explicit Signature(const v1::CompileResponse& compiled);

  std::span<const TensorId> inputs() const { return inputs_; }
  std::span<const TensorId> outputs() const { return outputs_; }
  // The inputs that a call changes.
  std::span<const TensorId> updated() const { return updated_; }
  // With its type and dims resolved.
  const v1::Tensor& descriptor(TensorId tensor) const { return descriptors_.at(tensor); }

 private:
  std::vector<TensorId> inputs_;
  std::vector<TensorId> outputs_;
  std::vector<TensorId> updated_;
  std::map<TensorId, v1::Tensor> descriptors_;
};

}  // namespace kernelwire::cli
