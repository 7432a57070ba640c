#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "graph/ir/graph.h"

namespace kernelwire {

// Works out the sizes of a graph's named dimensions from what one call says. Copyable, so that what
// a bound plan has settled is worked out once. The graph must outlive it.
class SizeSolver {
 public:
  explicit SizeSolver(const Graph& graph);

  // Each fails if it contradicts the graph or what is already known. The fault names `field`.
  absl::Status SetSize(std::string_view name, int64_t size, std::string_view field);
  absl::Status Observe(TensorId tensor, std::span<const int64_t> dims, std::string_view field);

  // The sizes by SymbolId, which Graph::CheckSizes accepts. A name that nothing settled is an
  // error, unless `default_to_maxima`: then it is at its maximum, halved as often as it takes to
  // make the graph valid.
  absl::StatusOr<std::vector<int64_t>> Solve(bool default_to_maxima = false) const;

 private:
  // Dimension `axis` of `tensor`, which is derived from names, was seen to have this size.
  struct Equation {
    TensorId tensor;
    size_t axis;
    int64_t size;
    std::string field;
  };

  const Dim& DimOf(const Equation& equation) const;
  // Whether `dim` can have this size. If that settles a name, it is recorded.
  bool Fits(const Dim& dim, int64_t size);
  bool IsSettled(const Dim& dim) const;
  void LeaveOpen(Equation equation);
  void Settle(SymbolId symbol, int64_t size);
  // Applies the equations of newly settled names, until no more names follow from them.
  absl::Status Propagate();
  absl::Status Mismatch(TensorId tensor, size_t axis, int64_t size, std::string_view field) const;
  absl::StatusOr<std::vector<int64_t>> SolveWithDefaults(int halvings) const;

  const Graph* graph_;
  std::vector<int64_t> sizes_;  // Negative while unknown.
  std::vector<Equation> equations_;
  // For an unknown name, the indices of the equations that it occurs in.
  absl::flat_hash_map<SymbolId, std::vector<size_t>> open_;
  std::vector<SymbolId> to_propagate_;
};

}  // namespace kernelwire
