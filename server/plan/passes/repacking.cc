#include "server/plan/passes/repacking.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "kernels/common/transposition.h"
#include "server/plan/ir/program.h"
#include "server/plan/ir/strides.h"

namespace kernelwire {
namespace {

// The kernels that gain from it take columns of b in multiples of this.
constexpr int64_t kColumnBytes = 16;

// The operands of a product that would be repacked together, or none.
ValueIds WeightsToRepack(const v1::Node& node, const ValueTable& values) {
  const auto of = [&](const auto& matmul, bool takes_batch) {
    const Value& b = values[matmul.b()];
    ValueIds weights;
    if (BitsOf(values[matmul.a()].type) > 16 || BitsOf(b.type) > 16 || b.stride(-1) != 1 ||
        !FillsMultipleOf(kColumnBytes, b.type, b.dim(-2)) ||
        (!takes_batch && RowCount(b, 2) != 1)) {
      return weights;
    }
    weights.push_back(static_cast<ValueId>(matmul.b()));
    if (matmul.has_b_scale()) weights.push_back(static_cast<ValueId>(matmul.b_scale()));
    if (matmul.has_b_zero_point()) weights.push_back(static_cast<ValueId>(matmul.b_zero_point()));
    return weights;
  };
  if (node.has_matmul()) return of(node.matmul(), /*takes_batch=*/false);
  return node.has_grouped_matmul() ? of(node.grouped_matmul(), /*takes_batch=*/true) : ValueIds();
}

// Whether its sizes are fixed, and its elements fill their memory in some order of the axes.
bool IsDense(const TensorInfo& tensor) {
  std::multimap<int64_t, int64_t> size_by_stride;
  for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
    const int64_t size = tensor.dims[axis].constant().value_or(0);
    if (size == 0) return false;
    if (size > 1) size_by_stride.emplace(tensor.strides[axis].constant().value_or(0), size);
  }
  int64_t covered = 1;
  return std::ranges::all_of(size_by_stride, [&](const auto& axis) {
    return axis.first == std::exchange(covered, covered * axis.second);
  });
}

// Makes the columns of `view` contiguous. It may be some of the columns of the tensor's matrices.
std::optional<Repacking> Transposing(TensorId id, const TensorInfo& tensor, const Value& view) {
  if (view.rank() < 2 || view.stride(-1) != 1 || tensor.ragged || !IsDense(tensor)) {
    return std::nullopt;
  }
  const int64_t rows = view.dim(-2).constant().value_or(0);
  const int64_t columns = view.stride(-2).constant().value_or(0);
  const int64_t volume = Volume(tensor.dims).constant().value_or(0);
  const int bits = BitsOf(tensor.type);
  if (rows < 2 || columns < 2 || bits == 6 || volume % rows != 0 || volume / rows % columns != 0) {
    return std::nullopt;
  }
  Repacking repacking = {.tensor = id, .matrices = {volume / rows / columns, rows, columns, bits}};
  if (!InPlaceTransposition::Of(repacking.matrices)) return std::nullopt;

  for (size_t axis = 0; axis < tensor.dims.size(); ++axis) {
    const int64_t size = tensor.dims[axis].constant().value_or(0);
    const int64_t stride = tensor.strides[axis].constant().value_or(0);
    if (size == 1 || stride % (rows * columns) == 0) {
      repacking.strides.emplace_back(stride);
    } else if (columns % (stride * size) == 0) {
      repacking.strides.emplace_back(stride * rows);
    } else if (stride % columns == 0 && rows * columns % (stride * size) == 0) {
      repacking.strides.emplace_back(stride / columns);
    } else {
      return std::nullopt;  // The axis runs on from one row or matrix into the next.
    }
  }
  return repacking;
}

}  // namespace

std::vector<Repacking> FindRepackings(const Graph& graph, const Program& program) {
  const ValueTable& values = program.values;
  // Empty once a reader wants something else.
  std::map<TensorId, std::optional<Repacking>> wishes;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind != Instruction::Kind::kKernel) continue;
    const ValueIds weights = WeightsToRepack(instruction.operation.node, values);
    for (const ValueId read : instruction.reads) {
      const std::optional<TensorId> tensor = values.tensor(read);
      if (!tensor || program.is_written[*tensor]) continue;
      std::optional<Repacking> wish;
      if (std::ranges::count(weights, read) == std::ranges::count(instruction.reads, read)) {
        wish = Transposing(*tensor, graph.tensors()[*tensor], values[read]);
      }
      std::optional<Repacking>& agreed = wishes.try_emplace(*tensor, wish).first->second;
      if (!wish || !agreed || agreed->matrices != wish->matrices) {
        agreed.reset();
      } else if (read == weights.front()) {
        agreed->readers.push_back(instruction.operation.sources.front());
      }
    }
  }
  std::vector<Repacking> repackings;
  for (auto& [tensor, wish] : wishes) {
    if (wish) repackings.push_back(*std::move(wish));
  }
  return repackings;
}

const Repacking* FindRepacking(std::span<const Repacking> ordered, TensorId tensor) {
  const auto found = std::ranges::lower_bound(ordered, tensor, {}, &Repacking::tensor);
  return found != ordered.end() && found->tensor == tensor ? &*found : nullptr;
}

}  // namespace kernelwire
