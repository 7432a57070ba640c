#pragma once

// Normalizes one row with a whole block, and with as little latency as it can, since everything
// else waits for it. The later passes find the row in L1.

#include <cstdint>
#include <cute/config.hpp>

#include "kernels/common/half_pair.h"
#include "kernels/common/scalar_math.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kVectorElements = 8;

template <DataType kType>
struct FloatVector {
  CUTE_DEVICE explicit FloatVector(uint4 codes) {
    DecodePair<kType>(codes.x, elements[0], elements[1]);
    DecodePair<kType>(codes.y, elements[2], elements[3]);
    DecodePair<kType>(codes.z, elements[4], elements[5]);
    DecodePair<kType>(codes.w, elements[6], elements[7]);
  }

  CUTE_DEVICE uint4 Round() const {
    const auto pair = [&](int i) { return EncodePair<kType>(elements[i], elements[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  float elements[kVectorElements];
};

// A vector of an RMS norm with a scale, given its row's factor.
template <DataType kType>
CUTE_DEVICE uint4 Normalized(uint4 codes, float factor, uint4 scale) {
  FloatVector<kType> y(codes);
  const FloatVector<kType> scales(scale);
  for (int i = 0; i < kVectorElements; ++i)
    y.elements[i] = y.elements[i] * factor * scales.elements[i];
  return y.Round();
}

// Calls visit(index) for this thread's vectors of a row.
template <int kThreads, typename Visit>
CUTE_DEVICE void ForEachVector(const Linear& linear, Visit visit) {
#pragma unroll 2
  for (uint32_t index = threadIdx.x; index * kVectorElements < linear.k; index += kThreads)
    visit(index);
}

// `parts` may be used again only after another barrier.
template <int kWarps>
CUTE_DEVICE float SumOverBlock(float sum, float (&parts)[kWarps]) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
#pragma unroll
  for (const float part : parts) sum += part;
  return sum;
}

// Exact where that is a float, or a constant row would not be centered on 0.
CUTE_DEVICE float Quotient(float sum, float count) {
  const float reciprocal = QuickReciprocal(count);
  const float guess = sum * reciprocal;
  return isinf(guess) ? guess : fmaf(fmaf(-guess, count, sum), reciprocal, guess);
}

// Calls store(index, vector) for this thread's vectors of a row of norm(a). If the norm has a
// scale, it comes from scale_of(index).
template <DataType kType, int kThreads, typename ScaleOf, typename Store>
CUTE_DEVICE void NormalizeRow(const Linear& linear, int64_t row, ScaleOf scale_of, Store store) {
  using Vector = FloatVector<kType>;
  __shared__ __align__(16) float parts[2][kThreads / 32];
  const RowNorm& norm = linear.norm;
  const auto* x = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(linear.a.data) +
                                                 row * linear.a.stride);
  const auto mean_of = [&](int pass, auto term) {
    float sum = 0;
    ForEachVector<kThreads>(linear, [&](int index) {
      for (const float element : Vector(x[index]).elements) sum += term(element);
    });
    return Quotient(SumOverBlock(sum, parts[pass]), static_cast<float>(linear.k));
  };

  // The variance takes a pass of its own: E[x^2] - E[x]^2 cancels when the mean is large.
  const float center = norm.centered ? mean_of(0, [](float v) { return v; }) : 0;
  const float variance = mean_of(1, [&](float v) { return (v - center) * (v - center); });
  const float factor = Rsqrt(variance + norm.epsilon);

  ForEachVector<kThreads>(linear, [&](int index) {
    Vector y(x[index]);
    for (float& element : y.elements) element = (element - center) * factor;
    if (norm.scale != nullptr) {
      const Vector factors(scale_of(index));
      for (int i = 0; i < kVectorElements; ++i) y.elements[i] *= factors.elements[i];
    }
    if (norm.bias != nullptr) {
      const Vector terms(static_cast<const uint4*>(norm.bias)[index]);
      for (int i = 0; i < kVectorElements; ++i) y.elements[i] += terms.elements[i];
    }
    store(index, y.Round());
  });
}

}  // namespace kernelwire::cuda::hopper
