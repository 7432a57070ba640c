// The lowerings to kernels/cuda/rowwise/sample.h, apart from a plain `sample`.

#include "kernels/cuda/rowwise/sample.h"

#include <array>
#include <cstdint>
#include <optional>
#include <variant>

#include "absl/status/status_macros.h"
#include "kernels/cuda/hopper/launch.h"
#include "server/plan/lowering/common/row_layout.h"
#include "server/plan/lowering/common/rowwise.h"
#include "server/plan/lowering/cuda/item_runner.h"
#include "server/plan/lowering/cuda/launch_status.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire::cuda {
namespace {

bool WantsClusters(const Value& logits, const VariantBuilder& builder) {
  // Below this, a cluster's barriers cost more than its blocks save.
  constexpr int64_t kLeastLength = 24576;
  const int64_t rows = builder.Largest(Volume(std::span(logits.dims).first(logits.rank() - 1)));
  return builder.device().compute_capability == hopper::kComputeCapability &&
         rows <= builder.device().processors / 2 && builder.Largest(logits.dim(-1)) >= kLeastLength;
}

absl::Status SupportsClusterSample(const Operation& operation, const VariantBuilder& builder) {
  const v1::Sample& sample = operation.node.sample();
  const bool pays = !IsArgmax(sample) && WantsClusters(builder.value(sample.logits()), builder);
  return pays ? absl::OkStatus() : Decline("");
}

absl::Status RunClusterSample(const RowOp& op, const StepContext& context) {
  return LaunchStatus(
      LaunchSample(std::get<SampleRows>(op), BlocksPerRow::kCluster, LaunchSiteIn(context)));
}

absl::Status SupportsRadixTopK(const Operation& operation, const VariantBuilder& builder) {
  constexpr int64_t kLeastLength = 8192;
  const v1::TopK& top_k = operation.node.top_k();
  const Value& x = builder.value(top_k.x());
  const int64_t length = builder.Largest(x.dim(-1));
  const bool suits = (IsHalf(x.type) || x.type == DataType::kFloat32) && !top_k.smallest() &&
                     top_k.axis() == x.rank() - 1 && x.stride(-1) == 1 &&
                     top_k.k() <= kMaxRadixTopK && length >= kLeastLength && length <= INT32_MAX;
  return suits ? absl::OkStatus() : Decline("");
}

absl::Status LowerRadixTopK(const Operation& operation, VariantBuilder& builder) {
  const v1::TopK& top_k = operation.node.top_k();
  RowLayout results(static_cast<ValueId>(top_k.values()), RowLayout::Axes().set(top_k.axis()),
                    builder);
  const bool has_clusters = WantsClusters(builder.value(top_k.x()), builder);
  builder.Emit([x = static_cast<ValueId>(top_k.x()),
                values = results.Output(static_cast<ValueId>(top_k.values()), "values"),
                indices = results.Output(static_cast<ValueId>(top_k.indices()), "indices"),
                blocks = has_clusters ? BlocksPerRow::kCluster
                                      : BlocksPerRow::kOne](const StepContext& context) {
    const TopKArgs args = {.x = context[x], .values = context[values], .indices = context[indices]};
    return LaunchStatus(LaunchRadixTopK(args, blocks, LaunchSiteIn(context)));
  });
  return results.Finish();
}

constexpr std::array kLowerings = {
    Lowering{v1::Node::kSample, "cluster_sample", SupportsClusterSample,
             LowerRowwiseTo<RunClusterSample>},
    Lowering{v1::Node::kTopK, "radix_top_k", SupportsRadixTopK, LowerRadixTopK},
};

}  // namespace

Lowerings SampleLowerings() { return kLowerings; }

}  // namespace kernelwire::cuda
