#include "client/cpp/builder/graph_builder.h"

#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "graph/ir/data_type.h"
#include "graph/ir/graph.h"

namespace kernelwire::client {

GraphBuilder& GraphBuilder::SetName(std::string_view name) {
  graph_.set_name(name);
  return *this;
}

GraphBuilder& GraphBuilder::SetIoDataType(DataType type) {
  graph_.set_io_data_type(ToProto(type));
  return *this;
}

GraphBuilder& GraphBuilder::SetIntermediateDataType(DataType type) {
  graph_.set_intermediate_data_type(ToProto(type));
  return *this;
}

GraphBuilder& GraphBuilder::SetComputeDataType(DataType type) {
  graph_.set_compute_data_type(ToProto(type));
  return *this;
}

GraphBuilder& GraphBuilder::SetAllowTf32(bool allow) {
  graph_.set_allow_tf32(allow);
  return *this;
}

GraphBuilder& GraphBuilder::SetBatchDimName(std::string_view name) {
  graph_.set_batch_dim_name(name);
  return *this;
}

TensorDescriptor GraphBuilder::NewTensor(std::string_view name) {
  do {
    ++last_new_uid_;
  } while (tensors_by_uid_.contains(last_new_uid_));
  return TensorDescriptor().SetUid(last_new_uid_).SetName(name);
}

GraphBuilder& GraphBuilder::AddTensor(const TensorDescriptor& tensor) {
  // Another descriptor under a known uid is added too, so that Build reports the pair.
  const auto [known, is_new] = tensors_by_uid_.try_emplace(tensor.uid(), tensor);
  if (is_new || known->second != tensor) *graph_.add_tensors() = tensor.ToProto();
  return *this;
}

GraphBuilder& GraphBuilder::AddNode(v1::Node node, const std::vector<TensorDescriptor>& tensors) {
  *graph_.add_nodes() = std::move(node);
  for (const TensorDescriptor& tensor : tensors) AddTensor(tensor);
  return *this;
}

absl::StatusOr<v1::Graph> GraphBuilder::Build() const {
  v1::Graph graph = graph_;
  if (graph.intermediate_data_type() == v1::DATA_TYPE_UNSPECIFIED) {
    graph.set_intermediate_data_type(graph.io_data_type());
  }
  ABSL_RETURN_IF_ERROR(Graph::Create(graph).status());
  return graph;
}

}  // namespace kernelwire::client
