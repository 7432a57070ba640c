#pragma once

// Some ops are one kernel for both devices: a struct whose items() are independent, and whose call
// operator does one of them. Their lowerings are templates over a device's ItemRunner, whose
// Run(work, context) does all the items, and whose kMaxWordBytes is the most that one should copy.

#include "absl/status/status.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// Refuses an output whose elements share bytes, unless it is contiguous.
absl::Status SupportsOutputLayout(const Operation& operation, const VariantBuilder& builder);
// Refuses an output whose elements share bytes.
absl::Status SupportsWholeBytes(const Operation& operation, const VariantBuilder& builder);

// Whether the node asks for float64, or float32 would lose bits of `input` or `output`.
bool NeedsDouble(const v1::Node& node, const Value& input, const Value& output);

// Adds a step that runs resolve(Real(), context), where Real is double or float.
template <typename Runner, typename Resolve>
void EmitItems(VariantBuilder& builder, bool in_double, Resolve resolve) {
  builder.Emit([=](const StepContext& context) {
    return in_double ? Runner::Run(resolve(double{}, context), context)
                     : Runner::Run(resolve(float{}, context), context);
  });
}

}  // namespace kernelwire
