#pragma once

#include <vector>

#include "absl/status/status.h"
#include "kernels/common/elementwise/element_space.h"
#include "kernels/common/elementwise/pointwise_program.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// A pointwise operation and its chain, in the form that every pointwise kernel takes.
class PointwiseChain {
 public:
  PointwiseChain(const Operation& operation, const VariantBuilder& builder);

  const PointwiseProgram& program() const { return program_; }
  ElementSpace Resolve(const StepContext& context) const;

 private:
  class Compiler;

  PointwiseProgram program_;
  std::vector<ValueId> inputs_;
  ValueId output_;
};

// Whether the operation only moves whole bytes from one tensor to another.
absl::Status SupportsCopy(const Operation& operation, const VariantBuilder& builder);

}  // namespace kernelwire
