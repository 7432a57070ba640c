#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "graph/ir/size_rule.h"
#include "graph/ir/symbol_table.h"
#include "graph/ir/tensor_info.h"
#include "graph/validate/fault_list.h"
#include "graph/validate/order.h"
#include "graph/validate/topology.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// The tensors of a graph while it is being validated, by their index in the message. A tensor that
// a fault touches stays unresolved, and what depends on it is not checked, so faults never cascade.
class Draft {
 public:
  // Checks every descriptor and resolves the graph's inputs. The arguments must outlive it.
  Draft(const v1::Graph& graph, const Topology& topology, const Order& order, FaultList& faults);

  const v1::Graph& graph() const { return graph_; }
  const Topology& topology() const { return topology_; }
  const SymbolTable& symbols() const { return symbols_; }
  FaultList& faults() const { return faults_; }
  const std::vector<SizeRule>& size_rules() const { return size_rules_; }

  // Null while it is unresolved.
  TensorInfo* tensor(int64_t index) { return tensors_[index] ? &*tensors_[index] : nullptr; }
  // Whether a node can be checked against it: it is resolved, and so are its ragged offsets.
  bool IsReady(int64_t index) const;

  // Resolves a tensor, if its descriptor agrees with `dims`. If that has no type, it gets `type`,
  // or else the graph's default.
  TensorInfo* Resolve(int index, Dims dims, DataType type);

  // Demands that `slack` is not negative: now if that is certain either way, or else of each call.
  bool Require(const Dim& slack, const FaultScope& scope, std::string_view field,
               absl::FunctionRef<std::string()> message);

  // Checks what needs all the nodes to have been resolved.
  void Finish() const;

  std::string Spell(const Dim& dim) const { return dim.ToString(symbols_.names()); }
  std::string Spell(const Dims& dims) const { return ToString(dims, symbols_.names()); }

 private:
  std::vector<bool> CheckDescriptors() const;
  SymbolTable SettleSymbols(const Order& order) const;
  std::optional<Dims> DeclaredDims(int index) const;
  bool MatchesDeclaredDims(int index, const Dims& dims) const;
  bool ResolveType(int index, DataType type, TensorInfo& info) const;
  bool CheckDims(int index, const Dims& dims);

  FaultScope scope(int index) const { return TensorScope(graph_, index, faults_); }

  const v1::Graph& graph_;
  const Topology& topology_;
  FaultList& faults_;
  std::vector<bool> is_usable_;
  SymbolTable symbols_;
  std::vector<Dims> declared_dims_;
  std::vector<std::optional<TensorInfo>> tensors_;
  std::vector<SizeRule> size_rules_;
  absl::flat_hash_set<std::string> known_slacks_;
};

}  // namespace kernelwire
