// When sampling spreads each row over a cluster.

#include "kernels/cuda/rowwise/hopper/sample.h"

#include <array>
#include <cstdint>
#include <variant>

#include "kernels/cuda/hopper/launch.h"
#include "server/plan/lowering/common/rowwise.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

// Below this, a cluster's barriers cost more than its blocks save.
constexpr int64_t kLeastVocabulary = 24576;

absl::Status Supports(const Operation& operation, const VariantBuilder& builder) {
  const v1::Sample& sample = operation.node.sample();
  const int64_t rows = builder.Largest(Volume(builder.value(sample.tokens()).dims));
  const bool pays = builder.device().compute_capability == hopper::kComputeCapability &&
                    sample.has_temperature() && 2 * rows <= builder.device().processors &&
                    builder.Largest(builder.value(sample.logits()).dim(-1)) >= kLeastVocabulary;
  return pays ? absl::OkStatus() : Decline("");
}

absl::Status Run(const RowOp& op, const LaunchContext& launch_context) {
  return LaunchStatus(
      hopper::LaunchClusterSample(std::get<SampleRows>(op), launch_context.cuda_stream));
}

constexpr std::array<Lowering, 1> kLowerings = {
    {{v1::Node::kSample, "cluster_sample", Supports, LowerRowwiseTo<Run>}}};

}  // namespace

Lowerings HopperSampleLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
