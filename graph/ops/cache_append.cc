#include <optional>

#include "graph/ops/node_context.h"
#include "graph/ops/op_table.h"
#include "graph/ops/sequences.h"

namespace kernelwire {
namespace {

// The output is the cache under a new uid, so its descriptor may only repeat the cache's.
void ShareStorage(NodeContext& node, const Arg& cache) {
  const auto id = static_cast<TensorId>(cache.operand->tensor);
  if (!cache->storage && !node.IsGraphInput(cache)) {
    node.Fail(Reason::kInvalidGraph, "cache",
              absl::StrCat(node.Label(cache), " is computed by the graph; expected an input of ",
                           "the graph, or the output of another update"));
  }
  cache->is_updated = !cache->storage;

  const Arg output = node.Produce("output", cache->dims, cache->type);
  if (!output) return;
  node.ExpectType(output, cache->type);
  ExpectNotRagged(node, output);
  if (output->has_declared_strides && output->strides != cache->strides) {
    node.Fail(Reason::kInvalidValue, "output",
              absl::StrCat(node.Label(output), " has strides ", node.Spell(output->strides),
                           "; expected the cache's, ", node.Spell(cache->strides)));
  }
  output->strides = cache->strides;
  output->has_declared_strides = cache->has_declared_strides;
  output->alignment_bytes = cache->alignment_bytes;
  output->storage = cache->storage.value_or(id);
}

}  // namespace

void ResolveCacheAppend(NodeContext& node) {
  const Arg cache = node.Input("cache");
  const Arg values = node.Input("values");
  const Arg table = node.Input("page_table");
  const Arg scale = node.Input("scale");
  ShareStorage(node, cache);
  node.ExpectFloat(scale);

  const std::optional<SequenceDims> rows = SequencesOf(node, values);
  if (!ExpectNotRagged(node, cache)) return;
  const std::optional<SequenceDims> slots =
      table ? PagedSequencesOf(node, cache, table) : SequencesOf(node, cache);
  if (!rows || !slots) return;
  if (rows->batch != slots->batch) node.FailPair("batch sizes", table ? table : cache, values);
  if (values.dim(-2) != cache.dim(-2) || values.dim(-1) != cache.dim(-1)) {
    node.FailPair("heads or head dimensions", cache, values);
  }
  ExpectPerSequence(node, node.Input("positions"), rows->batch);
  ExpectPerSequence(node, node.Input("lengths"), rows->batch);
  node.ExpectOneOr(scale, {cache.dim(-2)});
}

}  // namespace kernelwire
