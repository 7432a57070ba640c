// Which models and which calls can be batched. batch.cc moves their bytes.

#include "server/engine/models/batch_layout.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/element.h"
#include "graph/ir/fresh_seed.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

template <typename... Parts>
absl::Status BadPadding(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("padding.", parts...));
}

bool LengthsFit(const v1::Binding& binding, DataType type, int64_t size) {
  if (!binding.has_data()) return false;
  const std::string lengths(binding.data().raw());
  for (int64_t i = 0; BytesOf(type, i) < std::ssize(lengths); ++i) {
    if (LoadElement<int64_t>(lengths.data(), type, i) > size) return false;
  }
  return true;
}

// A row's random numbers follow from the seed and its index, which a batch would change. Nobody can
// tell if the seed is fresh and each call has rows of its own, since rows draw independently.
bool DrawsDependOnBatch(const BoundPlan& plan, SymbolId batch, const v1::Node& node) {
  const Graph& graph = *plan.named().graph;
  const auto has_batch = [batch](const Dim& dim) {
    return std::ranges::any_of(dim.terms(), [batch](const Dim::Term& term) {
      return std::ranges::count(term.symbols, batch) > 0;
    });
  };
  const auto is_independent = [&](int64_t seed, int64_t rows) {
    const auto tensor = static_cast<TensorId>(seed);
    return IsFreshSeed(graph, tensor) && !plan.fixed().is_bound(tensor) &&
           std::ranges::any_of(graph.tensors()[rows].dims, has_batch);
  };
  if (const v1::Sample& sample = node.sample(); sample.has_temperature()) {
    return !sample.has_seed() || !is_independent(sample.seed(), sample.logits());
  }
  const v1::Attention& attention = node.attention();
  return attention.training() && attention.dropout() > 0 &&
         (!attention.has_dropout_seed() ||
          !is_independent(attention.dropout_seed(), attention.q()));
}

bool HaveSameValue(const v1::Binding* a, const v1::Binding* b) {
  if (a == nullptr || b == nullptr) return a == b;
  return a->data().raw() == b->data().raw() &&
         a->scalar().SerializeAsString() == b->scalar().SerializeAsString();
}

}  // namespace

std::optional<SymbolId> FindSymbol(const Graph& graph, std::string_view name) {
  const auto found = std::ranges::find(graph.symbol_names(), name);
  if (found == graph.symbol_names().end()) return std::nullopt;
  return static_cast<SymbolId>(found - graph.symbol_names().begin());
}

absl::StatusOr<BatchLayout> BatchLayout::Create(const BoundPlan& plan,
                                                const v1::SavedModel& saved) {
  const Graph& graph = *plan.named().graph;
  const std::optional<SymbolId> batch = FindSymbol(graph, saved.graph().batch_dim_name());
  if (!batch) return absl::UnimplementedError("its graph has no batch_dim_name");

  BatchLayout layout(graph);
  layout.batch_ = *batch;
  for (const TensorId input : plan.open_inputs()) {
    layout.input_indices_[input] = layout.inputs_.size();
    layout.inputs_.push_back({.tensor = input});
  }
  for (const TensorId output : plan.open_outputs()) layout.outputs_.push_back({.tensor = output});
  ABSL_RETURN_IF_ERROR(layout.ReadPadding(saved.padding()));

  for (const TensorId input : graph.inputs()) {
    const TensorInfo& info = graph.tensors()[input];
    const auto varies = [&layout](const Dim& dim) { return layout.Varies(dim); };
    if (info.is_updated) {
      return absl::UnimplementedError(absl::StrCat("it updates ", graph.TensorLabel(input)));
    }
    if (plan.fixed().is_bound(input) && std::ranges::any_of(info.dims, varies)) {
      return absl::UnimplementedError(absl::StrCat("the weight ", graph.TensorLabel(input),
                                                   " fixes the batch or a padded dimension"));
    }
  }
  const auto draws = [&](const v1::Node& node) { return DrawsDependOnBatch(plan, *batch, node); };
  if (std::ranges::any_of(graph.nodes(), draws)) {
    return absl::UnimplementedError("it draws random numbers, which a batch would change");
  }
  for (BatchedTensor& input : layout.inputs_) ABSL_RETURN_IF_ERROR(layout.FindBatchAxis(input));
  for (BatchedTensor& output : layout.outputs_) {
    ABSL_RETURN_IF_ERROR(layout.FindBatchAxis(output));
    if (output.batch_axis != kShared) continue;
    return absl::UnimplementedError(
        absl::StrCat("the output ", graph.TensorLabel(output.tensor), " has no batch dimension"));
  }
  return layout;
}

std::optional<size_t> BatchLayout::FindInput(std::optional<TensorId> tensor) const {
  const auto found = tensor ? input_indices_.find(*tensor) : input_indices_.end();
  return found != input_indices_.end() ? std::optional(found->second) : std::nullopt;
}

absl::Status BatchLayout::ReadPadding(const v1::SavedModel::Padding& padding) {
  for (const std::string& name : padding.dim_names()) {
    const std::optional<SymbolId> symbol = FindSymbol(*graph_, name);
    if (!symbol || *symbol == batch_) {
      return BadPadding("dim_names has ", Quoted(name), "; expected a dimension but the batch");
    }
    if (std::ranges::count(padded_, *symbol) == 0) padded_.push_back(*symbol);
  }

  const auto find_input = [this](std::string_view field,
                                 std::string_view name) -> absl::StatusOr<BatchedTensor*> {
    if (const auto index = FindInput(graph_->FindTensorByName(name))) return &inputs_[*index];
    return BadPadding(field, " has ", Quoted(name), ", which is no input that calls supply");
  };
  for (const auto& [name, value] : padding.values()) {
    ABSL_ASSIGN_OR_RETURN(BatchedTensor* const batched, find_input("values", name));
    const DataType type = graph_->tensors()[batched->tensor].type;
    batched->pad_code = Encode(type, value);
    if (IsFloat(type) || Decode<double>(type, batched->pad_code) == value) continue;
    return BadPadding("values: ", Quoted(name), " is ", type, ", which cannot hold ", value);
  }
  for (const auto& [name, dim_name] : padding.length_inputs()) {
    ABSL_ASSIGN_OR_RETURN(BatchedTensor* const batched, find_input("length_inputs", name));
    batched->holds_lengths_along = FindSymbol(*graph_, dim_name);
    if (std::ranges::count(padded_, batched->holds_lengths_along) > 0) continue;
    return BadPadding("length_inputs has ", Quoted(dim_name), ", which is not among dim_names");
  }
  return absl::OkStatus();
}

absl::Status BatchLayout::FindBatchAxis(BatchedTensor& batched) const {
  const TensorInfo& info = graph_->tensors()[batched.tensor];
  const auto refuse = [&](std::string_view problem) {
    return absl::UnimplementedError(absl::StrCat(graph_->TensorLabel(batched.tensor), " ",
                                                 ToString(info.dims, graph_->symbol_names()), " ",
                                                 problem));
  };
  bool varies = false;
  for (int axis = 0; axis < std::ssize(info.dims); ++axis) {
    if (!Varies(info.dims[axis])) continue;
    varies = true;
    const std::optional<SymbolId> symbol = info.dims[axis].symbol();
    if (!symbol) return refuse("has a size derived from the batch or a padded dimension");
    if (*symbol != batch_) continue;
    if (batched.batch_axis != kShared) return refuse("has the batch dimension twice");
    batched.batch_axis = axis;
  }
  if (!varies) return absl::OkStatus();
  if (batched.batch_axis == kShared) return refuse("is padded, but has no batch dimension");
  if (info.ragged || info.has_declared_strides || IsSubByte(info.type)) {
    return refuse("is ragged, has strides, or has elements smaller than a byte");
  }
  return absl::OkStatus();
}

bool BatchLayout::Varies(const Dim& dim) const {
  return std::ranges::any_of(dim.terms(), [this](const Dim::Term& term) {
    return std::ranges::count(term.symbols, batch_) > 0 ||
           std::ranges::find_first_of(term.symbols, padded_) != term.symbols.end();
  });
}

std::optional<BatchLayout::Member> BatchLayout::AsMember(const v1::ExecuteRequest& request,
                                                         Sizes sizes) const {
  if (request.outputs_as_numbers() || std::ranges::count(sizes, 0) > 0) return std::nullopt;
  Member member{.request = &request, .sizes = {sizes.begin(), sizes.end()}};
  member.inputs.resize(inputs_.size());
  for (const v1::Binding& binding : request.bindings()) {
    if (binding.has_resident() || !binding.data().numbers().empty()) return std::nullopt;
    const std::optional<TensorId> tensor = binding.has_name()
                                               ? graph_->FindTensorByName(binding.name())
                                               : graph_->FindTensorByUid(binding.uid());
    const std::optional<size_t> index = FindInput(tensor);
    if (!index || IsFreshSeed(*graph_, *tensor)) return std::nullopt;
    const BatchedTensor& batched = inputs_[*index];
    if (batched.holds_lengths_along && !LengthsFit(binding, graph_->tensors()[batched.tensor].type,
                                                   sizes[*batched.holds_lengths_along])) {
      return std::nullopt;
    }
    member.inputs[*index] = &binding;
  }
  return member;
}

bool BatchLayout::AreAlike(const Member& a, const Member& b) const {
  for (SymbolId symbol = 0; symbol < std::ssize(a.sizes); ++symbol) {
    const bool may_differ = symbol == batch_ || std::ranges::count(padded_, symbol) > 0;
    if (!may_differ && a.sizes[symbol] != b.sizes[symbol]) return false;
  }
  for (size_t input = 0; input < inputs_.size(); ++input) {
    if (inputs_[input].batch_axis != kShared) continue;
    if (!HaveSameValue(a.inputs[input], b.inputs[input])) return false;
  }
  return true;
}

}  // namespace kernelwire
