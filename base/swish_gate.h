#pragma once

#include <limits>

namespace kernelwire {

// swish(min(gate, gate_limit), beta) * (clamp(up, up_lower, up_upper) + up_offset). With its
// defaults it is SwiGLU.
struct SwishGate {
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  float gate_limit = kNoLimit;
  float beta = 1;
  float up_lower = -kNoLimit;
  float up_upper = kNoLimit;
  float up_offset = 0;
};

}  // namespace kernelwire
