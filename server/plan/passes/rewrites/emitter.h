#pragma once

#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/plan/ir/program.h"
#include "server/plan/passes/rewrites/layout.h"

namespace kernelwire::rewrites {

// Appends the instructions that compute the rewrites' operands. It computes nothing twice, so
// layers that share a mask also share what is derived from it.
class Emitter {
 public:
  explicit Emitter(Program& program) : program_(program), values_(program.values) {}

  // The node that `explain` and errors name for the instructions that follow.
  void set_source(NodeId source) { source_ = source; }

  DataType TypeOf(ValueId id) const { return values_[id].type; }

  // A view if the layout is strided, and otherwise a copy, which can only be read.
  ValueId Place(const Layout& layout);
  ValueId Constant(float number);
  ValueId Compute(v1::PointwiseMode mode, const std::vector<ValueId>& inputs,
                  DataType type = DataType::kFloat32);

  // The node computes in float32.
  Instruction& Append(v1::Node node);

 private:
  ValueId View(const Layout& layout);
  ValueId Copy(const Layout& layout);

  Program& program_;
  ValueTable& values_;
  NodeId source_ = 0;
  absl::flat_hash_map<ValueId, std::pair<Layout, ValueId>> last_placed_;  // By base.
  absl::flat_hash_map<float, ValueId> constants_;
  absl::flat_hash_map<std::tuple<v1::PointwiseMode, std::vector<ValueId>, DataType>, ValueId>
      computed_;
};

v1::Node PointwiseNode(v1::PointwiseMode mode, const std::vector<ValueId>& inputs, ValueId output);

}  // namespace kernelwire::rewrites
