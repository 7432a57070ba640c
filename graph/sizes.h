#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"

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
  // error, or at its maximum if `default_to_maxima`.
  absl::StatusOr<std::vector<int64_t>> Solve(bool default_to_maxima = false) const;

 private:
  const Graph* graph_;
  std::vector<std::optional<int64_t>> sizes_;
};

}  // namespace kernelwire
