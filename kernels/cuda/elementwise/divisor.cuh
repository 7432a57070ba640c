#pragma once

#include <cuda_runtime.h>

#include <cmath>

namespace kernelwire::cuda {

// Divides many numbers by one, in a third of a division's instructions. One correction of the
// product with the reciprocal rounds as the division does, while nothing is subnormal.
class ScaleDivisor {
 public:
  // Whether that holds for every quotient which a type of up to eight bits tells from 0.
  __device__ static bool IsExactFor(float divisor) {
    return fabsf(divisor) >= 0x1p-64F && fabsf(divisor) <= 0x1p64F;
  }

  __device__ explicit ScaleDivisor(float divisor) : divisor_(divisor), reciprocal_(1 / divisor) {}

  __device__ friend float operator/(float x, const ScaleDivisor& by) {
    const float guess = x * by.reciprocal_;
    const float remainder = fmaf(-guess, by.divisor_, x);
    // Zeros, with their signs, and infinities need no correction.
    return fabsf(remainder) < fabsf(x) ? fmaf(remainder, by.reciprocal_, guess) : guess;
  }

 private:
  float divisor_;
  float reciprocal_;
};

}  // namespace kernelwire::cuda
