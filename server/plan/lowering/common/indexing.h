#pragma once

// Gather, RoPE and cache appends, for both devices. See item_lowering.h.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "kernels/common/indexing/cache_append.h"
#include "kernels/common/indexing/gather.h"
#include "kernels/common/indexing/rope.h"
#include "server/plan/lowering/common/item_lowering.h"

namespace kernelwire {

template <typename Runner>
absl::Status LowerGather(const Operation& operation, VariantBuilder& builder) {
  const v1::Gather& gather = operation.node.gather();
  const auto output = static_cast<ValueId>(gather.output());
  const DataType type = builder.value(gather.data()).type;
  const ValueId gathered = builder.value(output).type == type
                               ? output
                               : builder.Temporary(type, builder.value(output).dims);
  builder.Emit([gather, gathered](const StepContext& context) {
    const Gather::Params params{.data = context[gather.data()],
                                .indices = context[gather.indices()],
                                .output = context[gathered],
                                .axis = gather.axis(),
                                .wraps_negative = gather.wrap_negative(),
                                .faults = context.faults()};
    return Runner::Run(Gather(params, Runner::kMaxWordBytes), context);
  });
  if (gathered == output) return absl::OkStatus();
  builder.Note("converted after gathering: the output's type is not the data's");
  return builder.Copy(gathered, output);
}

template <typename Real>
Rope<Real> ResolveRope(const v1::Rope& rope, const StepContext& context) {
  const TensorRef x = context[rope.x()];
  const TensorRef cos = context[rope.cos()];
  return {.x = BroadcastRef<4>(x),
          .y = BroadcastRef<4>(context[rope.y()]),
          .cos = BroadcastRef<3>(cos),
          .sin = BroadcastRef<3>(context[rope.sin()]),
          .positions = BroadcastRef<2>(context[Optional(rope.has_positions(), rope.positions())]),
          .batch = x.rank == 4 ? x.dim(0) : 1,
          .seq = Extent(x.dim(-3)),
          .heads = Extent(x.dim(-2)),
          .items_per_head = Rope<Real>::ItemsPerHead(x.dim(-1), cos.dim(-1)),
          .head_dim = x.dim(-1),
          .pairs = cos.dim(-1),
          .table_rows = cos.dim(0),
          .interleaved = rope.interleaved(),
          .faults = context.faults()};
}

template <typename Runner>
absl::Status LowerRope(const Operation& operation, VariantBuilder& builder) {
  const v1::Rope& rope = operation.node.rope();
  EmitItems<Runner>(builder,
                    NeedsDouble(operation.node, builder.value(rope.x()), builder.value(rope.y())),
                    [rope]<typename Real>(Real, const StepContext& context) {
                      return ResolveRope<Real>(rope, context);
                    });
  return absl::OkStatus();
}

inline RowLocator ResolveRowLocator(const Ragged& ragged, const TensorRef& values,
                                    const StepContext& context) {
  const TensorRef offsets = context[ragged.offsets];
  const int64_t row_stride = std::max<int64_t>(values.stride(0), 1);
  return {.offsets = BroadcastRef<1>(offsets),
          .batch = offsets.dim(0) - 1,
          .multiplier = ragged.multiplier,
          .row_stride = row_stride,
          .largest_offset = values.dim(0) * row_stride / ragged.multiplier};
}

template <typename Real>
CacheAppend<Real> ResolveCacheAppend(const v1::CacheAppend& append,
                                     const std::optional<Ragged>& ragged,
                                     const StepContext& context) {
  const TensorRef cache = context[append.cache()];
  const TensorRef values = context[append.values()];
  const TensorRef page_table = context[Optional(append.has_page_table(), append.page_table())];
  const bool runs_along_rows = values.dim(-1) == 1 && !ragged && !page_table.present();
  return {.cache = BroadcastRef<4>(cache),
          .values = BroadcastRef<4>(values),
          .positions = BroadcastRef<1>(context[append.positions()]),
          .lengths = BroadcastRef<1>(context[Optional(append.has_lengths(), append.lengths())]),
          .page_table = BroadcastRef<2>(page_table),
          .scale = BroadcastRef<1>(context[Optional(append.has_scale(), append.scale())]),
          .ragged = ragged ? ResolveRowLocator(*ragged, values, context) : RowLocator{},
          .sequences = ragged ? 1 : values.dim(0),
          .rows = values.dim(-3),
          .runs_along_rows = runs_along_rows,
          .row_items = Extent(CeilDiv(values.dim(-3), runs_along_rows ? kFragmentSize : 1)),
          .heads = Extent(values.dim(-2)),
          .fragments_per_head = Extent(CeilDiv(values.dim(-1), kFragmentSize)),
          .head_dim = values.dim(-1),
          .capacity = cache.dim(1) * (page_table.present() ? page_table.dim(1) : 1),
          .pages = cache.dim(0),
          .page_size = cache.dim(1),
          .faults = context.faults()};
}

template <typename Runner>
absl::Status LowerCacheAppend(const Operation& operation, VariantBuilder& builder) {
  const v1::CacheAppend& append = operation.node.cache_append();
  const Value& values = builder.value(append.values());
  EmitItems<Runner>(
      builder, NeedsDouble(operation.node, values, builder.value(append.cache())),
      [append, ragged = values.ragged]<typename Real>(Real, const StepContext& context) {
        return ResolveCacheAppend<Real>(append, ragged, context);
      });
  return absl::OkStatus();
}

template <typename Runner>
inline constexpr std::array kIndexingLowerings = {
    Lowering{v1::Node::kGather, "gather", SupportsOutputLayout, LowerGather<Runner>},
    Lowering{v1::Node::kRope, "rope", SupportsWholeBytes, LowerRope<Runner>},
    Lowering{v1::Node::kCacheAppend, "cache_append", SupportsWholeBytes, LowerCacheAppend<Runner>},
};

}  // namespace kernelwire
