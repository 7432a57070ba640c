#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/data_type.h"
#include "graph/ir/graph.h"
#include "kernelwire/v1/ops.pb.h"
#include "server/plan/ir/value.h"

namespace kernelwire {

// Float16, bfloat16 or float32: the types that a float32 accumulator can stand in for.
inline bool HoldsAccumulators(DataType type) { return IsHalf(type) || type == DataType::kFloat32; }

// A matmul's weight operand and its bias.
struct WeightValues {
  ValueId b = 0;
  std::optional<ValueId> scale;
  std::optional<ValueId> zero_point;
  std::optional<ValueId> bias;
};

// The prologue and epilogue that are fused into a matmul's kernel:
//
//   c = activation(norm(a) x b + bias) * (norm(a) x up.b + up.bias) + residual
//
// and then RoPE and cache appends on ranges of c's columns. All dimensions but the last are
// flattened into rows, so a and c may split them differently.
struct MatmulFusion {
  // Along the last dimension.
  struct Norm {
    bool centered = false;
    double epsilon = 0;
    std::optional<ValueId> scale;
    std::optional<ValueId> bias;
  };
  // Its x is a view of c.
  struct Rotation {
    NodeId node = 0;
    v1::Rope rope;
    int64_t first_column = 0;
  };
  // Its values are a view of c, or of the rotation's y.
  struct Append {
    NodeId node = 0;
    v1::CacheAppend append;
    int64_t first_column = 0;  // Of c, either way.
    bool rotated = false;
  };

  bool empty() const { return !norm && !up && !residual && !rotation && appends.empty(); }

  std::optional<Norm> norm;
  std::optional<WeightValues> up;
  std::optional<ValueId> residual;  // It has c's dimensions.
  std::optional<Rotation> rotation;
  std::vector<Append> appends;  // In the graph's order.
};

}  // namespace kernelwire
