#pragma once

// Simple ops share one kernel between the CPU and the GPU: a functor with items() independent work
// items, whose call operator does one of them. Their lowerings are templates over a device's
// ItemRunner. Its Run(work, context) is a parallel for over the items, and its kMaxWordBytes is the
// most that one item should copy.

#include "absl/status/status.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// Refuses a sub-byte output, unless it is contiguous.
absl::Status SupportsOutputLayout(const Operation& operation, const VariantBuilder& builder);
// Refuses a sub-byte output.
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
