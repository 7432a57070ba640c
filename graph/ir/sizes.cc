#include "graph/ir/sizes.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

constexpr int64_t kUnknown = -1;

}  // namespace

SizeSolver::SizeSolver(const Graph& graph)
    : graph_(&graph), sizes_(graph.symbol_maxima().size(), kUnknown) {}

absl::Status SizeSolver::SetSize(std::string_view name, int64_t size, std::string_view field) {
  const std::span<const std::string> names = graph_->symbol_names();
  const auto symbol = static_cast<SymbolId>(std::ranges::find(names, name) - names.begin());
  if (symbol == std::ssize(names)) {
    return Refuse(Reason::kInvalidValue, std::string(field),
                  absl::StrCat(field, ": the graph has no dimension named ", Quoted(name),
                               "; it has [", absl::StrJoin(names, ", "), "]"));
  }
  if (Fits(Dim::Symbol(symbol), size)) return Propagate();
  const std::string expected = sizes_[symbol] == kUnknown
                                   ? absl::StrCat("0 to ", graph_->symbol_maxima()[symbol])
                                   : absl::StrCat(sizes_[symbol], ", as elsewhere in the call");
  return Refuse(Reason::kShapeMismatch, std::string(field),
                absl::StrCat(field, ": ", name, " is ", size, "; expected ", expected));
}

absl::Status SizeSolver::Observe(TensorId tensor, std::span<const int64_t> dims,
                                 std::string_view field) {
  const Dims& expected = graph_->tensors()[tensor].dims;
  if (dims.size() != expected.size()) {
    return Refuse(Reason::kShapeMismatch, std::string(field),
                  absl::StrCat(field, ": ", graph_->TensorLabel(tensor), " has rank ", dims.size(),
                               "; expected dims ", ToString(expected, graph_->symbol_names())));
  }
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (!Fits(expected[axis], dims[axis])) return Mismatch(tensor, axis, dims[axis], field);
    if (!IsSettled(expected[axis])) LeaveOpen({tensor, axis, dims[axis], std::string(field)});
  }
  return Propagate();
}

absl::StatusOr<std::vector<int64_t>> SizeSolver::Solve(bool default_to_maxima) const {
  const auto unknown = std::ranges::find(sizes_, kUnknown);
  if (unknown == sizes_.end()) {
    ABSL_RETURN_IF_ERROR(graph_->CheckSizes(sizes_));
    return sizes_;
  }
  if (!default_to_maxima) {
    return Refuse(Reason::kAttributeNotSet, "dim_sizes",
                  absl::StrCat("no binding settles the size of dimension ",
                               Quoted(graph_->symbol_names()[unknown - sizes_.begin()]),
                               ": give it in dim_sizes"));
  }
  const auto largest = static_cast<uint64_t>(std::ranges::max(graph_->symbol_maxima()));
  for (int halvings = 0; halvings <= std::bit_width(largest); ++halvings) {
    if (auto sizes = SolveWithDefaults(halvings); sizes.ok()) return sizes;
  }
  return SolveWithDefaults(0);
}

absl::StatusOr<std::vector<int64_t>> SizeSolver::SolveWithDefaults(int halvings) const {
  SizeSolver solver = *this;
  for (size_t symbol = 0; symbol < sizes_.size(); ++symbol) {
    if (solver.sizes_[symbol] != kUnknown) continue;
    solver.Settle(static_cast<SymbolId>(symbol), graph_->symbol_maxima()[symbol] >> halvings);
    ABSL_RETURN_IF_ERROR(solver.Propagate());
  }
  return solver.Solve();
}

const Dim& SizeSolver::DimOf(const Equation& equation) const {
  return graph_->tensors()[equation.tensor].dims[equation.axis];
}

bool SizeSolver::IsSettled(const Dim& dim) const {
  return std::ranges::all_of(dim.terms(), [this](const Dim::Term& term) {
    return std::ranges::none_of(term.symbols, [this](SymbolId id) { return sizes_[id] < 0; });
  });
}

bool SizeSolver::Fits(const Dim& dim, int64_t size) {
  if (size < 0 || size > dim.UpperBound(graph_->symbol_maxima())) return false;
  std::optional<SymbolId> unknown;
  for (const Dim::Term& term : dim.terms()) {
    int degree = 0;
    for (const SymbolId symbol : term.symbols) {
      if (sizes_[symbol] != kUnknown) continue;
      if (unknown.value_or(symbol) != symbol || ++degree > 1) return true;  // Too early to tell.
      unknown = symbol;
    }
  }
  if (!unknown) return dim.Evaluate(sizes_) == size;

  const std::optional<int64_t> solution = dim.SolveFor(*unknown, size, sizes_);
  // Without a solution either no size fits or, as in batch*seq at batch 0, every size does.
  if (!solution) return dim.Evaluate(sizes_) == size;
  if (*solution < 0 || *solution > graph_->symbol_maxima()[*unknown]) return false;
  Settle(*unknown, *solution);
  return true;
}

void SizeSolver::LeaveOpen(Equation equation) {
  for (const Dim::Term& term : DimOf(equation).terms()) {
    for (const SymbolId symbol : term.symbols) {
      if (sizes_[symbol] != kUnknown) continue;
      std::vector<size_t>& indices = open_[symbol];
      if (indices.empty() || indices.back() != equations_.size()) {
        indices.push_back(equations_.size());
      }
    }
  }
  equations_.push_back(std::move(equation));
}

void SizeSolver::Settle(SymbolId symbol, int64_t size) {
  sizes_[symbol] = size;
  if (open_.contains(symbol)) to_propagate_.push_back(symbol);
}

absl::Status SizeSolver::Propagate() {
  while (!to_propagate_.empty()) {
    const auto waiting = open_.extract(to_propagate_.back());
    to_propagate_.pop_back();
    for (const size_t index : waiting.mapped()) {
      const Equation& equation = equations_[index];
      if (Fits(DimOf(equation), equation.size)) continue;
      return Mismatch(equation.tensor, equation.axis, equation.size, equation.field);
    }
  }
  if (open_.empty()) equations_.clear();
  return absl::OkStatus();
}

absl::Status SizeSolver::Mismatch(TensorId tensor, size_t axis, int64_t size,
                                  std::string_view field) const {
  const Dims& dims = graph_->tensors()[tensor].dims;
  const Dim& dim = dims[axis];
  std::string expected = dim.ToString(graph_->symbol_names());
  if (!IsSettled(dim)) {
    absl::StrAppend(&expected, ", at most ", dim.UpperBound(graph_->symbol_maxima()));
  } else if (!dim.constant()) {
    absl::StrAppend(&expected, ", which is ", dim.Evaluate(sizes_), " elsewhere in the call");
  }
  return Refuse(
      Reason::kShapeMismatch, std::string(field),
      absl::StrCat(field, ": dimension ", axis, " of ", graph_->TensorLabel(tensor), " ",
                   ToString(dims, graph_->symbol_names()), " is ", size, "; expected ", expected));
}

}  // namespace kernelwire
