#include "server/plan/lowering/common/attention/merge.h"

#include <optional>
#include <utility>
#include <vector>

#include "graph/ir/data_type.h"
#include "server/plan/lowering/common/attention/axes.h"

namespace kernelwire {
namespace {

struct Part {
  ValueId o = 0;
  std::optional<ValueId> lse, sum;

  PartialAttention Resolve(const StepContext& context) const {
    return {.o = kVectorAxes.Of(context[o]),
            .lse = kLseAxes.Of(context[lse]),
            .sum = kLseAxes.Of(context[sum])};
  }
};

void EmitMerge(std::vector<Part> parts, Part result, bool in_float64, MergeLauncher launch,
               VariantBuilder& builder) {
  builder.Emit([=, parts = std::move(parts)](const StepContext& context) {
    const TensorRef o = context[result.o];
    MergeParams params{.batch = AttentionAxes::Size(o, kVectorAxes.outer),
                       .rows = o.dim(kVectorAxes.row),
                       .heads = o.dim(kVectorAxes.head),
                       .head_dim = o.dim(kVectorAxes.last),
                       .in_float64 = in_float64,
                       .result = result.Resolve(context)};
    for (const Part& part : parts) params.parts[params.part_count++] = part.Resolve(context);
    return launch(params, context.launch_context());
  });
}

}  // namespace

absl::Status LowerMergeAttention(const Operation& operation, VariantBuilder& builder,
                                 MergeLauncher launch) {
  const v1::MergeAttention& merge = operation.node.merge_attention();
  const Value& o = builder.value(merge.o());
  const bool in_float64 = o.type == DataType::kFloat64 ||
                          FromProto(operation.node.compute_data_type()) == DataType::kFloat64;
  const DataType real_type = in_float64 ? DataType::kFloat64 : DataType::kFloat32;

  const auto temporary = [&] {
    const Dims& lse_dims = builder.value(merge.partial_lse(0)).dims;
    return Part{.o = builder.Temporary(real_type, o.dims),
                .lse = builder.Temporary(real_type, lse_dims),
                .sum = builder.Temporary(real_type, lse_dims)};
  };

  // With more parts than one launch takes, later launches merge the rest into the result so far,
  // which ping-pongs between two temporaries.
  std::vector<Part> places;
  std::vector<Part> parts;
  for (int i = 0; i < merge.partial_o_size(); ++i) {
    if (parts.size() == MergeParams::kMaxParts) {
      if (places.size() < 2) places.push_back(temporary());
      const Part joined = places.back();
      std::swap(places.front(), places.back());
      EmitMerge(std::exchange(parts, {joined}), joined, in_float64, launch, builder);
    }
    parts.push_back({.o = static_cast<ValueId>(merge.partial_o(i)),
                     .lse = static_cast<ValueId>(merge.partial_lse(i))});
  }

  // Two threads cannot write the same byte, so a sub-byte output goes through a temporary.
  const auto output = static_cast<ValueId>(merge.o());
  const Part result{.o = IsSubByte(o.type) ? builder.Temporary(real_type, o.dims) : output,
                    .lse = Optional(merge.has_lse(), merge.lse())};
  EmitMerge(std::move(parts), result, in_float64, launch, builder);
  return result.o == output ? absl::OkStatus() : builder.Copy(result.o, output);
}

}  // namespace kernelwire
