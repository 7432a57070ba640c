#pragma once

// Functions of single numbers that both devices share. All propagate NaN and are right at the
// infinities. The float forms of Exp and of the activations built on it call no library, so that
// CPU loops over them vectorize.

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "base/portable.h"

namespace kernelwire {

// Horner's rule, from the highest coefficient down.
template <typename... Coefficients>
KW_HOST_DEVICE float Polynomial(float x, float highest, Coefficients... lower) {
  ((highest = highest * x + lower), ...);
  return highest;
}

template <typename Number>
KW_HOST_DEVICE Number Min(Number x, Number y) {
  return x < y || std::isnan(x) ? x : y;
}

template <typename Number>
KW_HOST_DEVICE Number Max(Number x, Number y) {
  return x > y || std::isnan(x) ? x : y;
}

#ifdef __CUDA_ARCH__
template <>
KW_HOST_DEVICE float Min(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

template <>
KW_HOST_DEVICE float Max(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif

KW_HOST_DEVICE double Exp(double x) { return std::exp(x); }

KW_HOST_DEVICE float Exp(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // exp(x) = 2^n * exp(r), with n the integer nearest to x / ln 2.
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 0x1.62Ep-1F;  // Short, so that its product with n is exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = Min(Max(x, -105.0F), 89.0F);
  const float shifted = x * std::numbers::log2e_v<float> + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float series =
      Polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  // 2^n may be out of range where the result is not, so it is applied in two halves.
  const uint32_t exponents =
      std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(kRounder) + 2 * 127;
  return series * std::bit_cast<float>(exponents / 2 << 23) *
         std::bit_cast<float>((exponents - exponents / 2) << 23);
#endif
}

#ifdef __CUDACC__
// One instruction of the special-function unit. A subnormal result becomes 0.
__device__ __forceinline__ float QuickExp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
#endif

// A faster Exp for an argument that was itself rounded: the GPU's special-function unit then adds
// no more error than that rounding did.
KW_HOST_DEVICE double QuickExp(double x) { return Exp(x); }

KW_HOST_DEVICE float QuickExp(float x) {
#ifdef __CUDA_ARCH__
  return QuickExp2(x * std::numbers::log2e_v<float>);
#else
  return Exp(x);
#endif
}

// 1 / x to one unit in the last place, for x >= 1. A subnormal result may become 0.
KW_HOST_DEVICE double QuickReciprocal(double x) { return 1 / x; }

KW_HOST_DEVICE float QuickReciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

template <typename Real>
KW_HOST_DEVICE Real Rsqrt(Real x) {
#ifdef __CUDA_ARCH__
  return rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

template <typename Real>
KW_HOST_DEVICE Real Sigmoid(Real x) {
  return QuickReciprocal(1 + Exp(-x));
}

// x * gate, except that a gate of 0 gives 0 even for an infinite x.
template <typename Real>
KW_HOST_DEVICE Real Gated(Real x, Real gate) {
  return gate == 0 ? 0 : x * gate;
}

template <typename Real>
KW_HOST_DEVICE Real Swish(Real x, Real beta = 1) {
  return Gated(x, Sigmoid(beta * x));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
template <typename Real>
KW_HOST_DEVICE Real GeluTanh(Real x) {
  constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Real exponent = x * (Real(-kLinear * 0.044715) * x * x - Real(kLinear));
  return Gated(x, QuickReciprocal(1 + QuickExp(exponent)));
}

KW_HOST_DEVICE double Gelu(double x) { return Gated(x, std::erfc(-x / std::numbers::sqrt2) / 2); }

// The normal distribution's tail beyond a is exp(-a^2 / 2) * t * P(t), with t = 1 / (1 + 0.3 a) and
// a minimax fit P. Past the cut-off the tail underflows.
KW_HOST_DEVICE float Gelu(float x) {
  constexpr float kCutOff = 15;
  const float a = std::fmin(std::abs(x), kCutOff);
  const float t = QuickReciprocal(1 + 0.3F * a);
  const float fit = Polynomial(t, 0.0364226802F, -0.159968601F, 0.210415752F, -0.056666149F,
                               0.129670954F, 0.099742818F, 0.120750845F, 0.119631716F);
  return Max(x, 0.0F) - a * t * fit * QuickExp(-0.5F * a * a);
}

#ifdef __CUDACC__
// GELU to within a fifth of a float16 ulp, in two thirds of the instructions: the polynomial is a
// minimax fit of log2 of the normal distribution's tail.
__device__ __forceinline__ float GeluFor16Bits(float x) {
  const float a = fminf(fabsf(x), 13.5F);
  const float log_tail =
      Polynomial(a, 3.38144931e-8F, -2.08275228e-6F, 5.50071321e-5F, -8.24580693e-4F,
                 7.89465866e-3F, -0.0522869678F, -0.460568406F, -1.15026538F, -1.00007329F);
  return Max(x, 0.0F) - a * QuickExp2(log_tail);
}
#endif

template <typename Real>
KW_HOST_DEVICE Real Softplus(Real x, Real beta) {
  const Real z = beta * x;
  return (z > 0 ? x : 0) + std::log1p(Exp(-std::abs(z))) / beta;
}

}  // namespace kernelwire
