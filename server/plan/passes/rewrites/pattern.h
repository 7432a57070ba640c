#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "graph/ir/graph.h"
#include "server/plan/ir/program.h"
#include "server/plan/passes/rewrites/layout.h"

namespace kernelwire::rewrites {

// The most nodes in a row that a matcher steps over, which keeps the pass linear.
inline constexpr int kMaxSteps = 24;

inline ValueId Id(int64_t operand) { return static_cast<ValueId>(operand); }

// The types that rewrites work on. In float64, constants and kernels are not exact or fast enough.
inline bool IsModelType(DataType type) { return type == DataType::kFloat32 || IsHalf(type); }

// Whether `wide` has every number of the model type `type`.
inline bool Holds(DataType wide, DataType type) {
  return wide == type || wide == DataType::kFloat32;
}

// What a cast to `type` makes of the number.
double RoundedTo(DataType type, double number);

// Whether `number` is `exact`, but for that many roundings to the model type `type`.
bool IsNear(double number, double exact, DataType type, int roundings = 1);

// The vocabulary of the matchers. Each method asks how the caller's graph computes a value. Nodes
// that touch a ragged, sub-byte or float64 tensor are opaque to all of them.
class Pattern {
 public:
  using Pair = std::array<ValueId, 2>;
  struct Scaled {
    double factor = 1;
    ValueId value = 0;
  };
  // Gives the value of the same dims that a matcher will read in place of this one, if any.
  using Bypass = absl::FunctionRef<std::optional<ValueId>(ValueId)>;

  // Before layouts, while each instruction is still its node.
  Pattern(const Graph& graph, const Program& program);

  const Value& operator[](int64_t id) const { return values_[id]; }
  int64_t Largest(const Dim& dim) const { return dim.UpperBound(graph_.symbol_maxima()); }

  // A node without an op, if none computes it or that one is opaque.
  const v1::Node& Producer(ValueId id) const;

  // The inputs of the pointwise node that computes `id` in a model type, if it has this mode.
  std::optional<ValueId> Unary(ValueId id, v1::PointwiseMode mode) const;
  std::optional<Pair> Binary(ValueId id, v1::PointwiseMode mode) const;
  absl::InlinedVector<Pair, 2> EitherOrder(ValueId id, v1::PointwiseMode mode) const;

  // The number in all its elements, if that is fixed at compile time.
  std::optional<double> Constant(ValueId id) const { return Constant(id, kMaxSteps); }
  // x, if it is x + `term`.
  std::optional<ValueId> Plus(ValueId id, double term) const;
  // One multiplication or division by a constant, or a negation.
  std::optional<Scaled> Scaling(ValueId id) const;
  // Any number of them, or none.
  Scaled Unscaled(ValueId id) const;

  // Steps back over the casts that round no more than a result of `type` is rounded anyway.
  ValueId Uncast(ValueId id, DataType type) const;
  // Steps back over the casts that change no number.
  ValueId Unwidened(ValueId id) const;

  // Steps back over views, to a value whose strides are already final.
  std::optional<Layout> LayoutOf(ValueId id) const;
  std::optional<Layout> LayoutOf(ValueId id, Bypass bypass, int steps = kMaxSteps) const;

 private:
  struct Origin {
    const v1::Node* node = nullptr;
    bool is_opaque = true;
    std::optional<ValueId> viewed;  // The input of a view that keeps its type.
  };

  const v1::Pointwise* Arithmetic(ValueId id, v1::PointwiseMode mode) const;
  std::optional<ValueId> Converted(ValueId id) const;
  std::optional<double> Constant(ValueId id, int steps) const;

  const Graph& graph_;
  const ValueTable& values_;
  std::vector<Origin> origins_;  // By ValueId.
};

}  // namespace kernelwire::rewrites
