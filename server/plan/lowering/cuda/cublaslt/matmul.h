#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// The launches of a matmul that is one call of cuBLASLt, and what `explain` says of them.
struct BlasSequence {
  absl::Status operator()(const StepContext& context) const;

  std::vector<std::function<absl::Status(const StepContext&)>> launches;
  std::vector<std::string> notes;
};

// Reserves the sequence's workspace, but adds no step or note.
absl::StatusOr<BlasSequence> PlanBlasSequence(const Operation& operation, VariantBuilder& builder);

absl::Status SupportsBlasLt(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerToBlas(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
