#include "graph/validate/draft.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "graph/ir/data_type.h"
#include "graph/ir/dim_parser.h"
#include "graph/ir/scalar.h"
#include "graph/validate/descriptor_check.h"
#include "graph/validate/layout_check.h"

namespace kernelwire {
namespace {

using enum Reason;

constexpr int kNone = Topology::kNone;

bool CanBeOffsets(const TensorInfo& tensor) {
  return (tensor.type == DataType::kInt32 || tensor.type == DataType::kInt64) &&
         tensor.dims.size() == 1 && tensor.dims[0] != 1 && !tensor.ragged;
}

}  // namespace

Draft::Draft(const v1::Graph& graph, const Topology& topology, const Order& order,
             FaultList& faults)
    : graph_(graph),
      topology_(topology),
      faults_(faults),
      is_usable_(CheckDescriptors()),
      symbols_(SettleSymbols(order)),
      declared_dims_(graph.tensors_size()),
      tensors_(graph.tensors_size()) {
  for (int index = 0; index < graph.tensors_size(); ++index) {
    std::optional<Dims> dims = is_usable_[index] ? DeclaredDims(index) : std::nullopt;
    is_usable_[index] = dims && !topology.tensors[index].is_faulty;
    if (dims) declared_dims_[index] = *std::move(dims);
    if (topology.tensors[index].producer == kNone) {
      Resolve(index, declared_dims_[index], TypeOf(graph.tensors(index).value()));
    }
  }
}

std::vector<bool> Draft::CheckDescriptors() const {
  std::vector<bool> is_usable(graph_.tensors_size());
  for (int index = 0; index < graph_.tensors_size(); ++index) {
    is_usable[index] = CheckDescriptor(graph_.tensors(index), scope(index));
  }
  return is_usable;
}

SymbolTable Draft::SettleSymbols(const Order& order) const {
  std::vector<SymbolTable::Mention> mentions;
  for (const int index : order.tensors) {
    const v1::Tensor& tensor = graph_.tensors(index);
    const int rank = std::min({tensor.dim_names_size(), tensor.dims_size(), kMaxRank});
    for (int axis = 0; axis < rank; ++axis) {
      if (tensor.dim_names(axis).empty() || tensor.dims(axis) <= 0) continue;
      mentions.push_back({tensor.dim_names(axis), tensor.dims(axis)});
    }
  }
  return SymbolTable(mentions);
}

std::optional<Dims> Draft::DeclaredDims(int index) const {
  const v1::Tensor& tensor = graph_.tensors(index);
  if (IsByValue(tensor)) return Dims{1};
  const int64_t before = faults_.count();
  Dims dims(tensor.dims().begin(), tensor.dims().end());
  for (int axis = 0; axis < tensor.dim_names_size(); ++axis) {
    const std::string& text = tensor.dim_names(axis);
    if (text.empty()) continue;
    if (const absl::StatusOr<Dim> dim = symbols_.Parse(text); !dim.ok()) {
      const std::string field = absl::StrCat("dim_names[", axis, "]");
      scope(index).Add(kInvalidValue, field,
                       absl::StrCat(field, " is ", Quoted(text), ": ", dim.status().message()));
    } else if (const int64_t maximum = dim->Evaluate(symbols_.maxima());
               maximum != tensor.dims(axis)) {
      const std::string field = absl::StrCat("dims[", axis, "]");
      scope(index).Add(
          kInvalidValue, field,
          absl::StrCat(field, " is ", tensor.dims(axis), "; expected ", maximum,
                       ", which the rest of the graph makes the maximum of ", Quoted(text)));
    } else {
      dims[axis] = *dim;
    }
  }
  return faults_.count() == before ? std::optional(dims) : std::nullopt;
}

bool Draft::IsReady(int64_t index) const {
  if (!tensors_[index]) return false;
  const int offsets = topology_.tensors[index].offsets;
  return offsets == kNone || (tensors_[offsets] && CanBeOffsets(*tensors_[offsets]));
}

TensorInfo* Draft::Resolve(int index, Dims dims, DataType type) {
  const v1::Tensor& tensor = graph_.tensors(index);
  const Topology::Tensor& links = topology_.tensors[index];
  TensorInfo info = {.strides = ContiguousStrides(dims),
                     .is_virtual = tensor.is_virtual(),
                     .alignment_bytes = AlignmentOf(tensor),
                     .is_runtime_value = tensor.is_runtime_value()};
  const bool has_type = ResolveType(index, type, info);
  if (!is_usable_[index]) return nullptr;
  if (!MatchesDeclaredDims(index, dims) || !CheckDims(index, dims) || !has_type) return nullptr;
  info.dims = std::move(dims);

  if (!tensor.strides().empty() && !IsByValue(tensor)) {
    const Dims strides(tensor.strides().begin(), tensor.strides().end());
    if (strides.size() != info.dims.size()) {
      scope(index).Add(kInvalidValue, "strides",
                       absl::StrCat("strides is ", Spell(strides), "; expected one for each of ",
                                    "the dims, which are ", Spell(info.dims)));
      return nullptr;
    }
    info.has_declared_strides = strides != info.strides;
    info.strides = strides;
  }
  const bool is_written = links.producer != kNone || links.updater != kNone;
  if (!CheckLayout(info, is_written, symbols_.maxima(), symbols_.names(), scope(index))) {
    return nullptr;
  }
  if (tensor.has_value()) info.value_code = CodeOf(tensor.value(), info.type);
  if (links.offsets != kNone) info.ragged = Ragged{links.offsets, RaggedMultiplierOf(tensor)};
  return &tensors_[index].emplace(std::move(info));
}

bool Draft::ResolveType(int index, DataType type, TensorInfo& info) const {
  const v1::Tensor& tensor = graph_.tensors(index);
  const v1::DataType fallback =
      tensor.is_virtual() ? graph_.intermediate_data_type() : graph_.io_data_type();
  for (const DataType candidate : {FromProto(tensor.data_type()), type, FromProto(fallback)}) {
    info.type = candidate;
    if (candidate != DataType::kUnset) return true;
  }
  scope(index).Add(kAttributeNotSet, "data_type",
                   absl::StrCat("data_type is not set, and neither is the graph's ",
                                tensor.is_virtual() ? "intermediate" : "io", "_data_type"));
  return false;
}

bool Draft::MatchesDeclaredDims(int index, const Dims& dims) const {
  const Dims& declared = declared_dims_[index];
  if (declared.empty() || declared == dims) return true;
  // An output may give just the maxima, and leave the names to be inferred.
  Dims at_maxima;
  for (const Dim& dim : dims) at_maxima.emplace_back(dim.Evaluate(symbols_.maxima()));
  if (graph_.tensors(index).dim_names().empty() && declared == at_maxima) return true;

  const int node = topology_.tensors[index].producer;
  scope(index).Add(kShapeMismatch, "dims",
                   absl::StrCat("dims is ", Spell(declared), ", but ",
                                EntryLabel("nodes", node, graph_.nodes(node).name()), " produces ",
                                Spell(dims)));
  return false;
}

bool Draft::CheckDims(int index, const Dims& dims) {
  const auto describe = [&](std::string_view expected) {
    return absl::StrCat("dims is ", Spell(dims), "; expected ", expected);
  };
  if (dims.size() > kMaxRank) {
    scope(index).Add(kInvalidValue, "dims", describe(absl::StrCat("rank at most ", kMaxRank)));
    return false;
  }
  for (const Dim& dim : dims) {
    if (dim.UpperBound(symbols_.maxima()) < 1) {
      scope(index).Add(kInvalidValue, "dims", describe("positive sizes"));
      return false;
    }
    if (!dim.terms().empty() && Spell(dim).size() > kMaxDimLength) {
      scope(index).Add(kInvalidValue, "dims",
                       describe(absl::StrCat("at most ", kMaxDimLength, " characters in each")));
      return false;
    }
    if (!Require(dim, scope(index), "dims", [&] { return describe("sizes from 0 to 2^56"); })) {
      return false;
    }
  }
  return true;
}

bool Draft::Require(const Dim& slack, const FaultScope& scope, std::string_view field,
                    absl::FunctionRef<std::string()> message) {
  constexpr int64_t kSaturated = std::numeric_limits<int64_t>::max();
  const int64_t most = slack.UpperBound(symbols_.maxima());
  const int64_t worst_deficit = (0 - slack).UpperBound(symbols_.maxima());
  if (worst_deficit <= 0) return true;
  if (most < 0 || most == kSaturated || worst_deficit == kSaturated) {
    scope.Add(kInvalidValue, field, message());
    return false;
  }
  if (known_slacks_.insert(Spell(slack)).second) {
    size_rules_.push_back({slack, scope.Describe(kInvalidValue, field, message())});
  }
  return true;
}

void Draft::Finish() const {
  absl::flat_hash_map<std::string_view, int> bound_by_name;
  for (int index = 0; index < graph_.tensors_size(); ++index) {
    const int offsets = topology_.tensors[index].offsets;
    if (offsets != kNone && tensors_[offsets] && !CanBeOffsets(*tensors_[offsets])) {
      scope(index).Add(
          kInvalidValue, "ragged_offset_uid",
          absl::StrCat("its offsets ", LabelOf(graph_.tensors(offsets)), " are ",
                       tensors_[offsets]->ragged ? "ragged " : "", tensors_[offsets]->type, " ",
                       Spell(tensors_[offsets]->dims), "; expected int32 or int64 [batch+1]"));
    }

    const std::string& name = graph_.tensors(index).name();
    const std::optional<TensorInfo>& info = tensors_[index];
    if (name.empty() || !info || info->is_virtual || info->storage) continue;
    if (const auto [first, is_new] = bound_by_name.try_emplace(name, index); !is_new) {
      scope(index).Add(kInvalidGraph, "name",
                       absl::StrCat("duplicate name: tensors[", first->second,
                                    "] has it too, and calls bind tensors by name"));
    }
  }
}

}  // namespace kernelwire
