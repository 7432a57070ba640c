#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "graph/ir/dim.h"
#include "graph/ir/size_rule.h"
#include "graph/ir/tensor_info.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

using NodeId = int32_t;

class Draft;
struct Order;

struct GraphLimits {
  int64_t max_nodes = 100'000;
  int64_t max_tensors = 200'000;
};

// A graph that is known to be valid. Immutable.
//
// Its tensors, nodes and named dimensions are renumbered in an order that does not depend on names
// or uids, so whatever is derived from tensors(), nodes() and symbol_maxima() alone suits every
// graph with the same plan_key(). The remaining accessors lead back to the caller's names.
class Graph {
 public:
  // The error carries every fault that was found (see FaultsOf).
  static absl::StatusOr<Graph> Create(const v1::Graph& proto, const GraphLimits& limits = {});

  // By TensorId.
  std::span<const TensorInfo> tensors() const { return tensors_; }
  // By NodeId, in an order that can run: producers first, and readers of a tensor before the node
  // that updates it. Operand fields hold TensorIds. Names are cleared, the compute type and every
  // default that is one number are filled in, axes are not negative, and shape attributes are
  // resolved: read them from the output's dims, and a slice's from slice_begins (its ranges keep
  // only axis and step).
  std::span<const v1::Node> nodes() const { return nodes_; }
  // By SymbolId.
  Sizes symbol_maxima() const { return symbol_maxima_; }
  bool allow_tf32() const { return allow_tf32_; }

  // SHA-256 in hex, over everything including names and uids.
  const std::string& id() const { return id_; }
  // SHA-256 over everything but names and uids.
  const std::string& plan_key() const { return plan_key_; }

  // What calls bind, in the caller's order. Inputs include by-value scalars; outputs leave out
  // tensors that only rename the storage of an input.
  std::span<const TensorId> inputs() const { return inputs_; }
  std::span<const TensorId> outputs() const { return outputs_; }

  std::optional<TensorId> FindTensorByName(std::string_view name) const;
  std::optional<TensorId> FindTensorByUid(int64_t uid) const;
  // The caller's descriptor, with its type and dims resolved.
  const v1::Tensor& descriptor(TensorId tensor) const { return descriptors_[tensor]; }
  std::span<const std::string> symbol_names() const { return symbol_names_; }
  // For messages: `"x"`, or `uid 3` if it has no name.
  std::string TensorLabel(TensorId tensor) const;
  // `nodes[2] "project"` and `nodes[2]`, by the caller's numbering.
  std::string NodeLabel(NodeId node) const;
  std::string NodeField(NodeId node) const;

  // Whether every dimension, slice and op of the graph is valid at these sizes.
  absl::Status CheckSizes(Sizes sizes) const;

 private:
  struct NodeOrigin {
    int index;
    std::string name;
  };

  // Renumbers a draft that has no faults. `nodes` are its resolved nodes, in order.
  void Adopt(Draft& draft, const Order& order, std::vector<v1::Node> nodes);

  std::vector<TensorInfo> tensors_;
  std::vector<v1::Node> nodes_;
  std::vector<int64_t> symbol_maxima_;
  bool allow_tf32_ = false;

  std::string id_;
  std::string plan_key_;
  std::vector<TensorId> inputs_;
  std::vector<TensorId> outputs_;
  std::vector<v1::Tensor> descriptors_;
  std::vector<std::string> symbol_names_;
  std::vector<NodeOrigin> node_origins_;
  absl::flat_hash_map<std::string, TensorId> tensor_by_name_;
  absl::flat_hash_map<int64_t, TensorId> tensor_by_uid_;
  std::vector<SizeRule> size_rules_;
};

}  // namespace kernelwire
