#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/ir/operands.h"
#include "graph/validate/fault_list.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// Who reads and writes what in a graph that may be faulty. Tensors and nodes go by their index in
// the message.
struct Topology {
  static constexpr int kNone = -1;

  struct Tensor {
    int producer = kNone;
    int offsets = kNone;  // If it is ragged.
    int updater = kNone;
    bool is_faulty = false;
  };
  struct Node {
    std::vector<Operand> operands;  // Those that exist, with their indices for uids.
    bool is_faulty = false;
  };

  static Topology Of(const v1::Graph& graph, FaultList& faults);

  std::vector<Tensor> tensors;
  std::vector<Node> nodes;
  absl::flat_hash_map<int64_t, int> tensor_by_uid;
};

inline FaultScope TensorScope(const v1::Graph& graph, int index, FaultList& faults) {
  return {faults, "tensors", index, graph.tensors(index).name()};
}
inline FaultScope NodeScope(const v1::Graph& graph, int index, FaultList& faults) {
  return {faults, "nodes", index, graph.nodes(index).name()};
}

// `"x"`, or `uid 3` if it has no name.
std::string LabelOf(const v1::Tensor& tensor);

}  // namespace kernelwire
