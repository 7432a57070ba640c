#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/ir/graph.h"
#include "server/plan/ir/operation.h"
#include "server/plan/ir/value.h"
#include "server/plan/ir/value_table.h"

namespace kernelwire {

using ValueIds = absl::InlinedVector<ValueId, 4>;

// An operation, and what the passes have found out about it.
struct Instruction {
  enum class Kind : uint8_t {
    kKernel,
    kView,     // Its output lies in storage that is already written.
    kDropped,  // Nothing needs it.
    kFused,    // A later instruction does its work. It is erased when the pass ends.
  };

  // Takes its reads and writes from the operation's node.
  static Instruction Of(Operation operation, const ValueTable& values);

  bool Runs(v1::Node::OpCase op) const {
    return kind == Kind::kKernel && operation.node.op_case() == op;
  }
  // Takes over the reads, sources and notes of `other`, except for the values that `other` writes.
  void Absorb(Instruction& other);

  Kind kind = Kind::kKernel;
  Operation operation;
  ValueIds reads;  // Once per use: the inputs in field order, then ragged offsets.
  ValueIds writes;
  std::optional<ValueId> updates;  // The storage that it changes in place.
  std::vector<std::string> notes;
};

// The planner's IR of a graph, which each pass rewrites. It holds no names.
struct Program {
  explicit Program(const Graph& graph);

  void EraseFused();

  ValueTable values;
  std::vector<Instruction> instructions;  // In the order in which they run.
  std::vector<bool> is_written;           // By TensorId: whether a node yields or updates it.
  bool allow_tf32 = false;
  bool fuses_into_matmuls = false;  // Whether each variant runs FuseIntoMatmuls on its copy.
};

}  // namespace kernelwire
