#include "graph/ir/graph.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/ir/canonical_bytes.h"
#include "graph/ir/data_type.h"
#include "graph/ir/operands.h"
#include "graph/ir/plan_key.h"
#include "graph/ops/op_table.h"
#include "graph/validate/descriptor_check.h"
#include "graph/validate/draft.h"
#include "graph/validate/fault_list.h"
#include "graph/validate/order.h"
#include "graph/validate/schema_check.h"
#include "graph/validate/topology.h"

namespace kernelwire {
namespace {

absl::Status CheckCount(std::string_view list, int64_t count, int64_t limit) {
  if (count <= limit) return absl::OkStatus();
  return Refuse(Reason::kLimitExceeded, std::string(list),
                absl::StrCat("the graph has ", count, " ", list, "; the limit is ", limit,
                             ", which a server's --max_", list, " sets"));
}

// A list can name one tensor any number of times, at a byte each, and each costs a planned step.
absl::Status CheckListedOperands(const v1::Graph& proto, int64_t max_tensors) {
  constexpr int64_t kPerTensor = 4;
  int64_t count = 0;
  for (const v1::Node& node : proto.nodes()) count += CountListedOperands(node);
  if (CeilDiv(count, kPerTensor) <= max_tensors) return absl::OkStatus();
  return Refuse(
      Reason::kLimitExceeded, "nodes",
      absl::StrCat("the nodes' lists of inputs have ", count, " entries; the limit is ", kPerTensor,
                   " times a server's --max_tensors, which is ", max_tensors));
}

std::optional<SymbolId> BatchSymbol(const Draft& draft) {
  const std::string& name = draft.graph().batch_dim_name();
  const std::optional<SymbolId> symbol = draft.symbols().Find(name);
  if (!name.empty() && !symbol) {
    draft.faults().Add(Reason::kInvalidValue, "batch_dim_name",
                       absl::StrCat("batch_dim_name is ", Quoted(name),
                                    "; expected the name of a dimension of some tensor"));
  }
  return symbol;
}

bool HasEffect(const v1::Graph& proto, const Topology& topology) {
  for (int index = 0; index < proto.tensors_size(); ++index) {
    const Topology::Tensor& links = topology.tensors[index];
    if (links.updater != Topology::kNone) return true;
    if (links.producer != Topology::kNone && !proto.tensors(index).is_virtual()) return true;
  }
  return false;
}

v1::Tensor ResolvedDescriptor(v1::Tensor tensor, const TensorInfo& info, const Draft& draft) {
  tensor.set_data_type(ToProto(info.type));
  tensor.clear_dims();
  tensor.clear_dim_names();
  const bool is_fixed =
      std::ranges::all_of(info.dims, [](const Dim& dim) { return dim.constant().has_value(); });
  for (const Dim& dim : info.dims) {
    tensor.add_dims(dim.Evaluate(draft.symbols().maxima()));
    if (!is_fixed) tensor.add_dim_names(dim.constant() ? "" : draft.Spell(dim));
  }
  if (IsByValue(tensor)) {
    tensor.clear_strides();
    tensor.add_strides(1);
  }
  if (info.ragged && !tensor.has_ragged_offset_uid()) {
    tensor.set_ragged_offset_uid(draft.graph().tensors(info.ragged->offsets).uid());
    tensor.set_ragged_offset_multiplier(info.ragged->multiplier);
  }
  return tensor;
}

}  // namespace

absl::StatusOr<Graph> Graph::Create(const v1::Graph& proto, const GraphLimits& limits) {
  ABSL_RETURN_IF_ERROR(CheckCount("nodes", proto.nodes_size(), limits.max_nodes));
  ABSL_RETURN_IF_ERROR(CheckCount("tensors", proto.tensors_size(), limits.max_tensors));
  ABSL_RETURN_IF_ERROR(CheckListedOperands(proto, limits.max_tensors));
  FaultList faults;
  CheckSchema(proto, faults);
  ABSL_RETURN_IF_ERROR(faults.ToStatus());

  const Topology topology = Topology::Of(proto, faults);
  const Order order = Order::Of(proto, topology, faults);
  Draft draft(proto, topology, order, faults);
  std::vector<v1::Node> nodes;
  nodes.reserve(order.nodes.size());
  for (const int index : order.nodes) nodes.push_back(ResolveNode(index, draft));
  draft.Finish();
  const std::optional<SymbolId> batch_symbol = BatchSymbol(draft);
  ABSL_RETURN_IF_ERROR(faults.ToStatus());
  if (!HasEffect(proto, topology)) {
    return Refuse(Reason::kInvalidGraph, "nodes",
                  "the graph has no output; expected a node that writes a tensor that is not "
                  "virtual, or updates one");
  }

  Graph graph;
  graph.Adopt(draft, order, std::move(nodes));
  graph.id_ = CanonicalBytes().Add(proto).Sha256();
  graph.plan_key_ = PlanKeyOf(graph, batch_symbol);
  return graph;
}

void Graph::Adopt(Draft& draft, const Order& order, std::vector<v1::Node> nodes) {
  const v1::Graph& proto = draft.graph();
  allow_tf32_ = proto.allow_tf32();
  symbol_names_.assign(draft.symbols().names().begin(), draft.symbols().names().end());
  symbol_maxima_.assign(draft.symbols().maxima().begin(), draft.symbols().maxima().end());
  size_rules_ = draft.size_rules();

  std::vector<TensorId> ids(order.tensors.size());
  for (TensorId id = 0; id < std::ssize(ids); ++id) ids[order.tensors[id]] = id;
  tensors_.reserve(ids.size());
  descriptors_.reserve(ids.size());
  for (const int index : order.tensors) {
    TensorInfo& info = tensors_.emplace_back(std::move(*draft.tensor(index)));
    descriptors_.push_back(ResolvedDescriptor(proto.tensors(index), info, draft));
    if (info.ragged) info.ragged->offsets = ids[info.ragged->offsets];
    if (info.storage) info.storage = ids[*info.storage];
  }

  for (int index = 0; index < proto.tensors_size(); ++index) {
    const TensorId id = ids[index];
    const bool is_bound = !tensors_[id].is_virtual && !tensors_[id].storage;
    const bool is_input = draft.topology().tensors[index].producer == Topology::kNone;
    if (is_bound) (is_input ? inputs_ : outputs_).push_back(id);
    tensor_by_uid_.emplace(descriptors_[id].uid(), id);
    if (descriptors_[id].name().empty()) continue;
    // Only the tensors that calls bind have unique names.
    TensorId& named = tensor_by_name_.try_emplace(descriptors_[id].name(), id).first->second;
    if (is_bound) named = id;
  }

  nodes_ = std::move(nodes);
  for (v1::Node& node : nodes_) {
    RenumberOperands(node, [this](int64_t uid) { return tensor_by_uid_.at(uid); });
  }
  for (const int index : order.nodes) node_origins_.push_back({index, proto.nodes(index).name()});
}

std::optional<TensorId> Graph::FindTensorByName(std::string_view name) const {
  const auto entry = tensor_by_name_.find(name);
  return entry != tensor_by_name_.end() ? std::optional(entry->second) : std::nullopt;
}

std::optional<TensorId> Graph::FindTensorByUid(int64_t uid) const {
  const auto entry = tensor_by_uid_.find(uid);
  return entry != tensor_by_uid_.end() ? std::optional(entry->second) : std::nullopt;
}

std::string Graph::TensorLabel(TensorId tensor) const { return LabelOf(descriptors_[tensor]); }

std::string Graph::NodeLabel(NodeId node) const {
  return EntryLabel("nodes", node_origins_[node].index, node_origins_[node].name);
}

std::string Graph::NodeField(NodeId node) const {
  return EntryLabel("nodes", node_origins_[node].index, "");
}

absl::Status Graph::CheckSizes(Sizes sizes) const {
  if (sizes.size() != symbol_maxima_.size()) {
    return Refuse(Reason::kShapeMismatch, "dim_sizes",
                  absl::StrCat("the graph has ", symbol_maxima_.size(), " named dimensions, not ",
                               sizes.size()));
  }
  for (size_t symbol = 0; symbol < sizes.size(); ++symbol) {
    if (sizes[symbol] >= 0 && sizes[symbol] <= symbol_maxima_[symbol]) continue;
    return Refuse(Reason::kShapeMismatch, "dim_sizes",
                  absl::StrCat(symbol_names_[symbol], " is ", sizes[symbol], "; expected 0 to ",
                               symbol_maxima_[symbol]));
  }
  for (const auto& [slack, fault] : size_rules_) {
    if (slack.Evaluate(sizes) >= 0) continue;
    std::string message = absl::StrCat(fault.message, ". In this call");
    for (size_t symbol = 0; symbol < sizes.size(); ++symbol) {
      absl::StrAppend(&message, symbol > 0 ? ", " : " ", symbol_names_[symbol], " = ",
                      sizes[symbol]);
    }
    return Refuse(fault.reason, fault.field, std::move(message));
  }
  return absl::OkStatus();
}

}  // namespace kernelwire
