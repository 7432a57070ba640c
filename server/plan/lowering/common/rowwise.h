#pragma once

#include <array>

#include "absl/status/status.h"
#include "kernels/common/rowwise/row_op.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// How a device runs a row op. Everything else about their lowering is the same on all devices.
using RowRunner = absl::Status (*)(const RowOp& op, const StepContext& context);

// Whether a sample only takes the likeliest token, and so runs as an argmax.
bool IsArgmax(const v1::Sample& sample);

absl::Status LowerRowwise(const Operation& operation, VariantBuilder& builder, RowRunner run);

template <RowRunner kRun>
absl::Status LowerRowwiseTo(const Operation& operation, VariantBuilder& builder) {
  return LowerRowwise(operation, builder, kRun);
}

template <RowRunner kRun>
inline constexpr std::array<Lowering, 6> kRowwiseLowerings = {{
    {v1::Node::kLayerNorm, "layer_norm", nullptr, LowerRowwiseTo<kRun>},
    {v1::Node::kRmsNorm, "rms_norm", nullptr, LowerRowwiseTo<kRun>},
    {v1::Node::kSoftmax, "softmax", nullptr, LowerRowwiseTo<kRun>},
    {v1::Node::kReduce, "reduce", nullptr, LowerRowwiseTo<kRun>},
    {v1::Node::kArgmax, "argmax", nullptr, LowerRowwiseTo<kRun>},
    {v1::Node::kSample, "sample", nullptr, LowerRowwiseTo<kRun>},
}};

}  // namespace kernelwire
