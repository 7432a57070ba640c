#pragma once

// Turns the nodes that bias or hide scores into the attention op's one mask.
//
// The care is for a row whose keys are all hidden. With -infinity, the softmax and the attention op
// both give 0. With a type's lowest number, rounding absorbs the scores, so the softmax is uniform.
// The op adds its mask in float32, where only a number near float32's lowest does the same.

#include <cstdint>
#include <span>

#include "server/plan/passes/rewrites/emitter.h"
#include "server/plan/passes/rewrites/layout.h"

namespace kernelwire::rewrites {

struct Mask {
  enum class Kind : uint8_t {
    kAdd,       // scores + term
    kSubtract,  // scores - term
    kKeep,      // term ? scores : fill
    kHide,      // term ? fill : scores
  };

  bool selects() const { return kind == Kind::kKeep || kind == Kind::kHide; }

  Kind kind = Kind::kAdd;
  DataType stored = DataType::kFloat32;  // What its result is rounded to before the softmax.
  double fill = 0;                       // Already rounded.
  Layout term;
};

// False if a fill is so high that it could compete with the scores of visible keys.
bool CanCombine(std::span<const Mask> masks);

// There must be at least one.
ValueId Combine(std::span<const Mask> masks, Emitter& emitter);

}  // namespace kernelwire::rewrites
