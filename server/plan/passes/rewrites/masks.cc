#include "server/plan/passes/rewrites/masks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "base/element.h"

namespace kernelwire::rewrites {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr double kLowestFloat16 = RangeOf(DataType::kFloat16).lowest;
// Below this, a number rounds to kLowestFloat16 or to -infinity.
constexpr float kNearLowestFloat16 = kLowestFloat16 + 16;
// From here down, a sum with any score is the number itself.
constexpr double kAbsorbing = -1e30;
// From here down, a number is far below any score, though not below any mask. Models use -1e9.
constexpr double kFarBelowScores = -1e8;

bool IsLowestFloat16(const Mask& mask) {
  return mask.stored == DataType::kFloat16 && mask.fill == kLowestFloat16;
}

ValueId Addend(const Mask& mask, Emitter& emitter) {
  ValueId term = emitter.Place(mask.term);
  if (mask.kind == Mask::Kind::kSubtract) {
    term = emitter.Compute(v1::POINTWISE_MODE_NEG, {term}, emitter.TypeOf(term));
  }
  // What overflows the scores' type must still become -infinity.
  if (IsHalf(mask.stored) && emitter.TypeOf(term) != mask.stored) {
    term = emitter.Compute(v1::POINTWISE_MODE_CAST, {term}, mask.stored);
  }
  if (mask.stored != DataType::kFloat16) return term;

  const ValueId hides = emitter.Compute(
      v1::POINTWISE_MODE_LT, {term, emitter.Constant(kNearLowestFloat16)}, DataType::kBool);
  const ValueId lowered =
      emitter.Compute(v1::POINTWISE_MODE_ADD, {term, emitter.Constant(kLowest)});
  return emitter.Compute(v1::POINTWISE_MODE_SELECT, {hides, lowered, term});
}

ValueId Select(const Mask& mask, ValueId kept, Emitter& emitter) {
  const ValueId condition = emitter.Place(mask.term);
  const ValueId fill =
      emitter.Constant(mask.fill <= kAbsorbing ? static_cast<float>(mask.fill) : kLowest);
  const bool keeps = mask.kind == Mask::Kind::kKeep;
  return emitter.Compute(v1::POINTWISE_MODE_SELECT,
                         {condition, keeps ? kept : fill, keeps ? fill : kept});
}

}  // namespace

bool CanCombine(std::span<const Mask> masks) {
  const double highest_fill = masks.size() == 1 ? kFarBelowScores : kAbsorbing;
  return std::ranges::all_of(masks, [&](const Mask& mask) {
    return !mask.selects() || mask.fill <= highest_fill || IsLowestFloat16(mask);
  });
}

ValueId Combine(std::span<const Mask> masks, Emitter& emitter) {
  const Mask& first = masks.front();
  if (masks.size() == 1 && first.selects() && std::isinf(first.fill)) {
    const ValueId condition = emitter.Place(first.term);
    if (first.kind == Mask::Kind::kKeep) return condition;
    return emitter.Compute(v1::POINTWISE_MODE_NOT, {condition}, DataType::kBool);
  }
  ValueId sum =
      first.selects() ? Select(first, emitter.Constant(0), emitter) : Addend(first, emitter);
  for (const Mask& mask : masks.subspan(1)) {
    sum = mask.selects() ? Select(mask, sum, emitter)
                         : emitter.Compute(v1::POINTWISE_MODE_ADD, {sum, Addend(mask, emitter)});
  }
  return sum;
}

}  // namespace kernelwire::rewrites
