#pragma once

#include <cute/config.hpp>

#include "base/epilogue.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire::cuda::hopper {

// An epilogue's activation, for results that are rounded to 16 bits.
struct FastActivation {
  FastActivation() = default;
  explicit FastActivation(const Epilogue& epilogue)
      : kind(epilogue.activation),
        lower(static_cast<float>(epilogue.lower)),
        upper(static_cast<float>(epilogue.upper)) {}

  template <int kCount>
  CUTE_DEVICE void ApplyTo(float (&values)[kCount]) const {
    const auto apply = [&](auto function) {
#pragma unroll
      for (float& x : values) x = function(x);
    };
    switch (kind) {
      case Activation::kNone:
        return;
      case Activation::kRelu:
        return apply([](float x) { return Max(x, 0.0F); });
      case Activation::kClamp:
        return apply([&](float x) { return Min(Max(x, lower), upper); });
      case Activation::kGelu:
        return apply([](float x) { return GeluFor16Bits(x); });
      case Activation::kGeluTanh:
        return apply([](float x) { return GeluTanh(x); });
      case Activation::kSwish:  // QuickExp's error is far below that of a 16-bit result.
        return apply([](float x) { return Gated(x, QuickReciprocal(1 + QuickExp(-x))); });
    }
  }

  Activation kind = Activation::kNone;
  float lower = 0;
  float upper = 0;
};

}  // namespace kernelwire::cuda::hopper
