#pragma once

#include <cute/config.hpp>

#include "base/swish_gate.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire::cuda::hopper::grouped {

// QuickExp's error is far below that of a 16-bit result.
CUTE_DEVICE float Apply(const SwishGate& form, float gate, float up) {
  gate = Min(gate, form.gate_limit);
  return Gated(gate, QuickReciprocal(1 + QuickExp(-form.beta * gate))) *
         (Min(Max(up, form.up_lower), form.up_upper) + form.up_offset);
}

}  // namespace kernelwire::cuda::hopper::grouped
