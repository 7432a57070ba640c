#include "graph/validate/topology.h"

#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/validate/descriptor_check.h"

namespace kernelwire {
namespace {

using enum Reason;

constexpr int kNone = Topology::kNone;

class Linker {
 public:
  Linker(const v1::Graph& graph, FaultList& faults) : graph_(graph), faults_(faults) {}

  Topology Link() && {
    topology_.tensors.resize(graph_.tensors_size());
    topology_.nodes.resize(graph_.nodes_size());
    for (int tensor = 0; tensor < graph_.tensors_size(); ++tensor) IndexTensor(tensor);
    for (int node = 0; node < graph_.nodes_size(); ++node) LinkNode(node);
    for (int tensor = 0; tensor < graph_.tensors_size(); ++tensor) {
      LinkOffsets(tensor);
      CheckSource(tensor);
    }
    return std::move(topology_);
  }

 private:
  void RejectTensor(int tensor, Reason reason, std::string_view field, std::string_view message) {
    TensorScope(graph_, tensor, faults_).Add(reason, field, message);
    topology_.tensors[tensor].is_faulty = true;
  }

  void RejectOperand(int node, Reason reason, std::string_view field, std::string_view cause) {
    const std::string_view op = OpName(graph_.nodes(node));
    NodeScope(graph_, node, faults_)
        .Add(reason, absl::StrCat(op, ".", field), absl::StrCat(op, " ", field, " ", cause));
    topology_.nodes[node].is_faulty = true;
  }

  std::string NodeLabel(int node) const {
    return EntryLabel("nodes", node, graph_.nodes(node).name());
  }

  int Find(int64_t uid) const {
    const auto entry = topology_.tensor_by_uid.find(uid);
    return entry != topology_.tensor_by_uid.end() ? entry->second : kNone;
  }

  void IndexTensor(int index) {
    const v1::Tensor& tensor = graph_.tensors(index);
    if (!tensor.has_uid()) return RejectTensor(index, kAttributeNotSet, "uid", "uid is not set");
    const auto [first, is_new] = topology_.tensor_by_uid.try_emplace(tensor.uid(), index);
    if (is_new) return;
    RejectTensor(index, kInvalidGraph, "uid",
                 absl::StrCat("duplicate uid: tensors[", first->second, "] has uid ", tensor.uid(),
                              " too; expected a unique one"));
    topology_.tensors[first->second].is_faulty = true;
  }

  void LinkNode(int index) {
    const v1::Node& node = graph_.nodes(index);
    if (node.op_case() == v1::Node::OP_NOT_SET) {
      NodeScope(graph_, index, faults_).Add(kAttributeNotSet, "op", "op is not set");
      topology_.nodes[index].is_faulty = true;
      lost_an_output_ = true;
      return;
    }
    for (const std::string_view field : MissingOperandsOf(node)) {
      RejectOperand(index, kAttributeNotSet, field, "is not set");
    }
    bool has_output = false;
    for (Operand operand : OperandsOf(node)) {
      const int64_t uid = std::exchange(operand.tensor, Find(operand.tensor));
      if (operand.tensor == kNone) {
        RejectOperand(index, kTensorNotFound, operand.path(),
                      absl::StrCat("is uid ", uid, ", which no tensor of the graph has"));
        lost_an_output_ |= operand.is_output();
        continue;
      }
      Topology::Tensor& tensor = topology_.tensors[operand.tensor];
      if (operand.is_output()) Claim(index, operand, tensor.producer, "written");
      if (operand.role == v1::OPERAND_ROLE_UPDATED)
        Claim(index, operand, tensor.updater, "updated");
      has_output |= operand.is_output();
      topology_.nodes[index].operands.push_back(operand);
    }
    lost_an_output_ |= !has_output;
  }

  void Claim(int node, const Operand& operand, int& owner, std::string_view verb) {
    if (owner == kNone) {
      owner = node;
      return;
    }
    RejectOperand(
        node, kInvalidGraph, operand.path(),
        absl::StrCat(LabelOf(graph_.tensors(static_cast<int>(operand.tensor))), " is already ",
                     verb, " by ", NodeLabel(owner), "; a uid may be ", verb, " once"));
    topology_.tensors[operand.tensor].is_faulty = true;
  }

  void LinkOffsets(int index) {
    const v1::Tensor& tensor = graph_.tensors(index);
    if (!tensor.has_ragged_offset_uid()) return;
    topology_.tensors[index].offsets = Find(tensor.ragged_offset_uid());
    if (topology_.tensors[index].offsets != kNone) return;
    RejectTensor(index, kTensorNotFound, "ragged_offset_uid",
                 absl::StrCat("ragged_offset_uid is ", tensor.ragged_offset_uid(),
                              ", which no tensor of the graph has"));
  }

  // A tensor gets its dims and data either from a node or from the caller.
  void CheckSource(int index) {
    const v1::Tensor& tensor = graph_.tensors(index);
    Topology::Tensor& links = topology_.tensors[index];
    if (links.is_faulty) return;
    if (IsByValue(tensor)) {
      const int writer = links.producer != kNone ? links.producer : links.updater;
      if (writer == kNone || tensor.is_virtual()) return;
      return RejectTensor(index, kInvalidGraph, "",
                          absl::StrCat(NodeLabel(writer), " cannot write to a by-value scalar"));
    }
    if (links.producer != kNone || (!tensor.is_virtual() && !tensor.dims().empty())) return;
    if (lost_an_output_) {
      links.is_faulty = true;  // Most likely it is that output, and one fault is enough.
    } else if (tensor.is_virtual()) {
      RejectTensor(index, kInvalidGraph, "is_virtual", "it is virtual, but no node produces it");
    } else {
      RejectTensor(index, kAttributeNotSet, "dims",
                   "dims is not set, and no node produces it (a scalar has dims [1])");
    }
  }

  const v1::Graph& graph_;
  FaultList& faults_;
  Topology topology_;
  bool lost_an_output_ = false;
};

}  // namespace

Topology Topology::Of(const v1::Graph& graph, FaultList& faults) {
  return Linker(graph, faults).Link();
}

std::string LabelOf(const v1::Tensor& tensor) {
  return tensor.name().empty() ? absl::StrCat("uid ", tensor.uid()) : Quoted(tensor.name());
}

}  // namespace kernelwire
