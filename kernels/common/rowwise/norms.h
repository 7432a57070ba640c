#pragma once

// The ops that map each row to a row. See kernels/common/rowwise/rows.h. Their tensors agree in
// every dimension, except that a statistic has one element per row.

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/common/rowwise/rows.h"
#include "kernels/common/scalar_math.h"

namespace kernelwire {

// LayerNorm, or without centering RMSNorm.
struct NormRows {
  int64_t tasks() const { return RowCount(x); }
  int64_t length() const { return x.dim(-1); }

  template <typename Real, typename ThreadGroup>
  KW_HOST_DEVICE void Run(const ThreadGroup& group, int64_t row) const {
    const StridedSpan in = RowOf(x, row);
    const auto count = static_cast<Real>(in.length);
    // The variance takes a pass of its own: E[x^2] - E[x]^2 cancels when the mean is large.
    const Real center = centered ? Sum<Real>(group, in, [](Real v) { return v; }) / count : 0;
    const Real squares = Sum<Real>(group, in, [&](Real v) { return (v - center) * (v - center); });
    const Real factor = Rsqrt(squares / count + static_cast<Real>(epsilon));
    if (group.rank() == 0) {
      if (mean.present()) RowOf(mean, row).Store(0, center);
      if (inv_std.present()) RowOf(inv_std, row).Store(0, factor);
    }

    const StridedSpan out = RowOf(y, row);
    const StridedSpan scales = scale.present() ? RowOf(scale, row) : StridedSpan{};
    const StridedSpan biases = bias.present() ? RowOf(bias, row) : StridedSpan{};
    ForEachFragment(group, in.length, [&](int64_t begin) {
      Fragment<Real> fragment = in.LoadFragment<Real>(begin);
      for (Real& v : fragment) v = (v - center) * factor;
      if (scale.present()) {
        const Fragment<Real> factors = scales.LoadFragment<Real>(begin);
        for (int i = 0; i < kFragmentSize; ++i) fragment[i] *= factors[i];
      }
      if (bias.present()) {
        const Fragment<Real> terms = biases.LoadFragment<Real>(begin);
        for (int i = 0; i < kFragmentSize; ++i) fragment[i] += terms[i];
      }
      out.StoreFragment(begin, fragment);
    });
  }

  TensorRef x;
  TensorRef scale;
  TensorRef bias;
  TensorRef y;
  TensorRef mean;
  TensorRef inv_std;
  double epsilon = 0;
  bool centered = false;
  DataType number = DataType::kFloat32;  // Float32 or float64.
};

struct SoftmaxRows {
  // The last two are what their formulas in plain ops give, and so NaN where all are -infinity.
  enum class Result : uint8_t {
    kProbabilities,
    kLogProbabilities,
    kLogSumExp,  // One for each row.
  };

  // `total` is the sum of exp(element - largest).
  template <typename Real>
  KW_HOST_DEVICE static Real LogSumExp(Real largest, Real total) {
    return std::isfinite(largest) ? largest + std::log(total)
                                  : std::numeric_limits<Real>::quiet_NaN();
  }

  int64_t tasks() const { return RowCount(x); }
  int64_t length() const { return x.dim(-1); }

  template <typename Real, typename ThreadGroup>
  KW_HOST_DEVICE void Run(const ThreadGroup& group, int64_t row) const {
    constexpr Real kLowest = -std::numeric_limits<Real>::infinity();
    const StridedSpan in = RowOf(x, row);
    const Real largest = Fold<Real>(
        group, in, kLowest, [](Real most, Real v, int64_t) { return Max(most, v); },
        [](Real u, Real v) { return Max(u, v); });
    const bool is_masked = largest == kLowest;
    const Real shift = is_masked ? 0 : largest;
    const Real total = Sum<Real>(group, in, [&](Real v) { return Exp(v - shift); });
    const Real factor = is_masked ? 0 : 1 / total;

    const StridedSpan out = RowOf(y, row);
    if (result == Result::kLogSumExp) {
      if (group.rank() == 0) out.Store(0, LogSumExp(largest, total));
      return;
    }
    const Real log_total = std::log(total);
    ForEachFragment(group, in.length, [&](int64_t begin) {
      Fragment<Real> fragment = in.LoadFragment<Real>(begin);
      if (result == Result::kLogProbabilities) {
        for (Real& v : fragment) v = v - largest - log_total;
      } else {
        for (Real& v : fragment) v = Exp(v - shift) * factor;
      }
      out.StoreFragment(begin, fragment);
    });
  }

  TensorRef x;
  TensorRef y;
  Result result = Result::kProbabilities;
  DataType number = DataType::kFloat32;  // Float32 or float64.
};

}  // namespace kernelwire
