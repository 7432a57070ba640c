#include "server/plan/lowering/common/top_k.h"

#include <array>
#include <cstdint>

#include "kernels/cpu/rowwise/top_k.h"
#include "server/plan/lowering/cpu/lowerings.h"

namespace kernelwire::cpu {
namespace {

absl::Status Run(const TopKArgs& args, const LaunchContext& launch_context) {
  TopK(args, *launch_context.workers);
  return absl::OkStatus();
}

absl::Status Lower(const Operation& operation, VariantBuilder& builder) {
  return LowerTopK(
      operation, builder,
      {.scratch_per_row = [](int64_t /*length*/, int64_t k) { return k; }, .run = Run});
}

constexpr std::array<Lowering, 1> kLowerings = {{{v1::Node::kTopK, "top_k", nullptr, Lower}}};

}  // namespace

Lowerings TopKLowerings() { return kLowerings; }

}  // namespace kernelwire::cpu
