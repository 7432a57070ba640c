#pragma once

#include <optional>
#include <vector>

#include "base/epilogue.h"
#include "server/plan/ir/operation.h"
#include "server/plan/ir/value.h"

namespace kernelwire {

// activation(gate) * up + residual: all the pointwise work that can follow a matmul in its kernel.
struct GatedSum {
  ValueId gate = 0;
  Epilogue activation;  // Without a bias.
  std::optional<ValueId> up;
  std::optional<ValueId> residual;
};

// Every way in which a pointwise operation, with its whole chain, matches that pattern.
std::vector<GatedSum> ReadAsGatedSums(const Operation& operation);

}  // namespace kernelwire
