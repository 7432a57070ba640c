#pragma once

// What the portable and the Hopper lowerings of a grouped matmul share.

#include "absl/status/statusor.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// Whether the operands are as kernels/cuda/matmul/grouped/grouped.h asks, but for a's layout.
absl::Status SupportsTensorCores(const Operation& operation, const VariantBuilder& builder);

// `a`, or else a copy of it, in contiguous rows that start on a multiple of 16 bytes.
absl::StatusOr<ValueId> WithAlignedRows(ValueId a, VariantBuilder& builder);

}  // namespace kernelwire::cuda
