#include "server/plan/lowering/common/top_k.h"

#include <array>
#include <cstdint>

#include "kernels/cuda/rowwise/top_k.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

absl::Status Run(const TopKArgs& args, const LaunchContext& launch_context) {
  return LaunchStatus(LaunchTopK(args, launch_context.cuda_stream));
}

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  return LowerTopK(operation, builder, {.scratch_per_row = TopKScratch, .run = Run});
}

constexpr std::array<Lowering, 1> kLowerings = {{{v1::Node::kTopK, "top_k", nullptr, Lower}}};

}  // namespace

Lowerings TopKLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
