#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "server/plan/lowering/cuda/cublaslt/recipe.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire::cuda {

// The value that a product reads for `input`, after the step that writes it if there is one.
ValueId Stage(const BlasRecipe::Input& input, std::string_view name, VariantBuilder& builder);

absl::Status SupportsBlasLt(const Operation& operation, const VariantBuilder& builder);
// A residual, through beta.
bool BlasLtFuses(const Operation& operation, const VariantBuilder& builder);
absl::Status LowerToBlas(const Operation& operation, VariantBuilder& builder);

}  // namespace kernelwire::cuda
