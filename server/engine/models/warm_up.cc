#include "server/engine/models/warm_up.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "server/engine/execution/inline_tensor.h"

namespace kernelwire {
namespace {

// The product of a call's named sizes, and the bytes of its inputs.
constexpr double kMaxVolume = 8192;
constexpr int64_t kMaxInputBytes = int64_t{64} << 20;

// The batch at `rows`, and all else at `size`, as far as the weights and the maxima allow.
std::optional<std::vector<int64_t>> SizesNear(const Model& model, int64_t rows, int64_t size) {
  const Graph& graph = model.graph();
  SizeSolver solver = model.WeightSizes();
  double volume = 1;
  for (SymbolId dim = 0; dim < std::ssize(graph.symbol_names()); ++dim) {
    const int64_t wanted =
        std::min(dim == model.batch_dim() ? rows : size, graph.symbol_maxima()[dim]);
    if (solver.SetSize(graph.symbol_names()[dim], wanted, "").ok()) {
      volume *= static_cast<double>(wanted);
    }
  }
  absl::StatusOr<std::vector<int64_t>> sizes = solver.Solve();
  if (!sizes.ok() || volume > kMaxVolume) return std::nullopt;
  return *std::move(sizes);
}

std::optional<v1::ExecuteRequest> CallWithZeros(const Model& model, Sizes sizes) {
  const Graph& graph = model.graph();
  v1::ExecuteRequest request;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    (*request.mutable_dim_sizes())[graph.symbol_names()[dim]] = sizes[dim];
  }
  int64_t room_bytes = kMaxInputBytes;
  for (const TensorId input : model.inputs()) {
    const TensorInfo& info = graph.tensors()[input];
    if (info.value_code) continue;
    const int64_t size_bytes = InlineTensor(info, sizes).size_bytes();
    room_bytes -= size_bytes;
    if (info.is_updated || room_bytes < 0) return std::nullopt;
    v1::Binding& binding = *request.add_bindings();
    binding.set_uid(graph.descriptor(input).uid());
    binding.mutable_data()->set_raw(absl::Cord(std::string(size_bytes, '\0')));
  }
  return request;
}

}  // namespace

std::vector<v1::ExecuteRequest> WarmUpCalls(const Model& model) {
  std::vector<v1::ExecuteRequest> calls;
  std::set<std::vector<int64_t>> seen;
  // Fewer than a plan keeps variants.
  for (const int64_t rows : {1, 2, 4, 8, 16, 32, 64}) {
    for (const int64_t size : {1, 16, 32, 64, 128, 256, 512}) {
      const std::optional<std::vector<int64_t>> sizes = SizesNear(model, rows, size);
      if (!sizes || !seen.insert(*sizes).second) continue;
      if (auto call = CallWithZeros(model, *sizes)) calls.push_back(*std::move(call));
    }
  }
  return calls;
}

}  // namespace kernelwire
