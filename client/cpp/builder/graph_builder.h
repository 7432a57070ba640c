#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "client/cpp/builder/operation.h"
#include "graph/ir/tensor_descriptor.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire::client {

// Collects operations and their tensors into a graph; graph.proto says what the settings mean.
class GraphBuilder {
 public:
  GraphBuilder& SetName(std::string_view name);
  GraphBuilder& SetIoDataType(DataType type);
  // Unset, it is the I/O type.
  GraphBuilder& SetIntermediateDataType(DataType type);
  GraphBuilder& SetComputeDataType(DataType type);
  GraphBuilder& SetAllowTf32(bool allow = true);
  GraphBuilder& SetBatchDimName(std::string_view name);

  // A descriptor with a uid that this graph has not seen. It joins the graph with its first
  // operation, and must not change after that.
  TensorDescriptor NewTensor(std::string_view name);

  // For a tensor that is no operand, such as ragged offsets.
  GraphBuilder& AddTensor(const TensorDescriptor& tensor);

  template <typename Op>
  GraphBuilder& Add(const Operation<Op>& operation) {
    return AddNode(operation.ToNode(), operation.tensors());
  }

  // Takes an operation that cannot be finalized alone, because it leaves types to the graph's
  // defaults or dims to be inferred.
  template <typename Op>
  GraphBuilder& Add(const OperationBuilder<Op>& builder) {
    return AddNode(builder.untyped_.ToNode(), builder.untyped_.Tensors());
  }

  // Validates the graph as a server does. The error carries every fault.
  absl::StatusOr<v1::Graph> Build() const;

 private:
  GraphBuilder& AddNode(v1::Node node, const std::vector<TensorDescriptor>& tensors);

  v1::Graph graph_;
  absl::flat_hash_map<int64_t, TensorDescriptor> tensors_by_uid_;
  int64_t last_new_uid_ = 0;
};

}  // namespace kernelwire::client
