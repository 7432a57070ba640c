#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/common/attention/params.h"
#include "kernels/common/fragment.h"

namespace kernelwire {

// Attention over some of the keys.
struct PartialAttention {
  AttentionTensor o, lse;
  // If present, the log-sum-exp is lse + log(sum). Keeping them apart saves a rounding between
  // launches.
  AttentionTensor sum;
};

// Joins partial results by their log-sum-exp. No output overlaps an input.
struct MergeParams {
  static constexpr int kMaxParts = 8;

  int64_t batch = 0;
  int64_t rows = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  bool in_float64 = false;

  int part_count = 0;
  std::array<PartialAttention, kMaxParts> parts;
  PartialAttention result;  // Its lse may be absent.

  KW_HOST_DEVICE int64_t vectors() const { return batch * rows * heads; }

  // Writes every `step`th column of one vector from `first` on, and with column 0 its lse.
  KW_HOST_DEVICE void Merge(int64_t vector, int64_t first, int64_t step) const {
    in_float64 ? MergeAs<double>(vector, first, step) : MergeAs<float>(vector, first, step);
  }

 private:
  template <typename Real>
  KW_HOST_DEVICE void MergeAs(int64_t vector, int64_t first, int64_t step) const {
    constexpr Real kNoKeys = -std::numeric_limits<Real>::infinity();
    const int64_t head = vector % heads;
    const int64_t row = vector / heads % rows;
    const int64_t outer = vector / heads / rows;
    const auto at = [&](const AttentionTensor& tensor, int64_t column) {
      return tensor.Offset(outer, row, head) + column * tensor.last_stride;
    };
    const auto load = [&](const AttentionTensor& tensor, int64_t column) {
      return LoadAnyElement<Real>(tensor.data, tensor.type, at(tensor, column));
    };
    const auto store = [&](const AttentionTensor& tensor, int64_t column, Real value) {
      StoreAnyElement(tensor.data, tensor.type, at(tensor, column), value, Overflow::kAsCast);
    };

    std::array<Real, kMaxParts> probabilities = {};
    Real max = kNoKeys;
    for (int i = 0; i < part_count; ++i) {
      probabilities[i] = load(parts[i].lse, 0);
      max = probabilities[i] > max ? probabilities[i] : max;
    }
    Real sum = 0;
    for (int i = 0; i < part_count; ++i) {
      probabilities[i] = probabilities[i] == kNoKeys ? 0 : std::exp(probabilities[i] - max);
      if (parts[i].sum.present()) probabilities[i] *= load(parts[i].sum, 0);
      sum += probabilities[i];
    }
    if (first == 0 && result.lse.present()) {
      store(result.lse, 0, result.sum.present() ? max : max + std::log(sum));
      if (result.sum.present()) store(result.sum, 0, sum);
    }

    for (int64_t column = first; column < head_dim; column += step) {
      Real total = 0;
      for (int i = 0; i < part_count; ++i) {
        if (probabilities[i] != 0) total += probabilities[i] * load(parts[i].o, column);
      }
      store(result.o, column, sum == 0 ? 0 : total / sum);
    }
  }
};

}  // namespace kernelwire
