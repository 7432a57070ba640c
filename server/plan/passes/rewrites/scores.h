#pragma once

#include <optional>
#include <vector>

#include "server/plan/passes/rewrites/masks.h"
#include "server/plan/passes/rewrites/pattern.h"

namespace kernelwire::rewrites {

// The product of the numbers that multiply q, k or the scores.
struct Scale {
  // One that only a call knows.
  struct Factor {
    v1::PointwiseMode mode;  // MUL or DIV.
    Layout number;
  };

  // If `id` is a value times or over one number, takes that number and returns the value.
  std::optional<ValueId> Take(const Pattern& pattern, ValueId id);

  double constant = 1;
  std::vector<Factor> factors;
};

// What a softmax takes: q × kᵀ, scaled, soft-capped and then masked.
struct Scores {
  ValueId product = 0;
  Layout q;    // [batch..., q_len, head_dim]
  Layout k;    // [batch..., kv_len, head_dim]
  Dims batch;  // The most dimensions into which any of the nodes divides it.
  Scale scale;
  std::optional<double> softcap;
  std::vector<Mask> masks;  // In order.
};

// Nothing unless q and k have this `type`.
std::optional<Scores> ReadScores(const Pattern& pattern, ValueId id, DataType type);

// The operands of the matmul that computes `id`, if they are not quantized.
std::optional<Pattern::Pair> Factors(const Pattern& pattern, ValueId id);

// Stretches a matmul's operand over the batch of its `product`.
Layout OverBatch(const Layout& operand, const Value& product);

// The input of a series of views that together regroup only the batch dimensions.
std::optional<ValueId> Regrouped(const Pattern& pattern, ValueId id);

}  // namespace kernelwire::rewrites
