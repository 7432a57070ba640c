#include "server/engine/generate/sampler_graph.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "graph/ir/data_type.h"
#include "server/engine/generate/generate_call.h"

namespace kernelwire {
namespace {

using Uid = int64_t;
using enum DataType;

// Just enough of a graph builder for the sampler. Everything computed is virtual until Output.
class Builder {
 public:
  struct Size {
    int64_t most;
    std::string name;
  };

  Builder() { graph_.set_compute_data_type(v1::DATA_TYPE_FLOAT32); }
  v1::Graph Finish() && { return std::move(graph_); }

  Uid Input(std::string_view name, DataType type, std::initializer_list<Size> sizes) {
    const Uid uid = Output(name, Tensor(type));
    for (const Size& size : sizes) {
      tensor(uid).add_dims(size.most);
      tensor(uid).add_dim_names(size.name);
    }
    return uid;
  }
  Uid Output(std::string_view name, Uid uid) {
    tensor(uid).set_name(name);
    tensor(uid).set_is_virtual(false);
    return uid;
  }
  Uid Tensor(DataType type) {
    v1::Tensor& added = *graph_.add_tensors();
    added.set_uid(graph_.tensors_size() - 1);
    added.set_data_type(ToProto(type));
    added.set_is_virtual(true);
    return added.uid();
  }
  Uid Zero(DataType type) {
    const Uid uid = Output("", Tensor(type));
    tensor(uid).mutable_value()->set_int32(0);
    return uid;
  }
  v1::Node& Node() { return *graph_.add_nodes(); }

  Uid Pointwise(v1::PointwiseMode mode, std::initializer_list<Uid> inputs,
                DataType type = kFloat32) {
    v1::Node& node = Node();
    if (type == kInt32 || type == kInt64) node.set_compute_data_type(v1::DATA_TYPE_INT64);
    v1::Pointwise& op = *node.mutable_pointwise();
    op.set_mode(mode);
    op.mutable_inputs()->Assign(inputs.begin(), inputs.end());
    op.set_output(Tensor(type));
    return op.output();
  }
  Uid Widen(Uid x) {
    const bool is_wide = tensor(x).data_type() == v1::DATA_TYPE_FLOAT32;
    return is_wide ? x : Pointwise(v1::POINTWISE_MODE_CAST, {x});
  }
  Uid Reshape(Uid x, std::initializer_list<int64_t> dims) {
    v1::Reshape& op = *Node().mutable_reshape();
    op.set_input(x);
    op.mutable_dims()->Assign(dims.begin(), dims.end());
    op.set_output(Like(x));
    return op.output();
  }
  Uid Gather(Uid data, Uid indices) {
    v1::Gather& op = *Node().mutable_gather();
    op.set_data(data);
    op.set_indices(indices);
    op.set_output(Like(data));
    return op.output();
  }
  // The elements at indices into all of x, as float32.
  Uid Take(Uid x, Uid indices) { return Widen(Gather(Reshape(x, {-1}), indices)); }
  Uid ReduceRows(v1::ReduceMode mode, Uid x) {
    v1::Reduce& op = *Node().mutable_reduce();
    op.set_mode(mode);
    op.set_x(x);
    op.add_axes(1);
    op.set_keep_dims(true);
    op.set_y(Tensor(kFloat32));
    return op.y();
  }
  v1::CacheAppend& Append(Uid cache, Uid values, Uid positions) {
    v1::CacheAppend& op = *Node().mutable_cache_append();
    op.set_cache(cache);
    op.set_values(values);
    op.set_positions(positions);
    op.set_output(Like(cache));
    return op;
  }

 private:
  v1::Tensor& tensor(Uid uid) { return *graph_.mutable_tensors(static_cast<int>(uid)); }
  Uid Like(Uid uid) { return Tensor(FromProto(tensor(uid).data_type())); }

  v1::Graph graph_;
};

// A cache append is a scatter, if each row of scores is a page and each token a slot in it.
Uid Adjust(Builder& g, Uid logits, const Builder::Size& rows, int64_t vocabulary) {
  const Builder::Size entries = {rows.most * vocabulary, "entries"};
  const Uid raw = g.Take(logits, g.Input("entry_index", kInt64, {entries}));
  const Uid x = g.Pointwise(v1::POINTWISE_MODE_ADD, {raw, g.Input("bias", kFloat32, {entries})});
  const Uid factor = g.Input("factor", kFloat32, {entries});
  const Uid lowered = g.Pointwise(v1::POINTWISE_MODE_SELECT,
                                  {g.Pointwise(v1::POINTWISE_MODE_LT, {x, g.Zero(kInt32)}, kBool),
                                   g.Pointwise(v1::POINTWISE_MODE_MUL, {x, factor}),
                                   g.Pointwise(v1::POINTWISE_MODE_DIV, {x, factor})});
  const Uid adjusted =
      g.Pointwise(v1::POINTWISE_MODE_SUB, {lowered, g.Input("penalty", kFloat32, {entries})});

  const Uid scores = g.Input("scores", kFloat32, {rows, {vocabulary}, {1}, {1}});
  const Uid copied = g.Append(scores, g.Reshape(logits, {0, 0, 1, 1}), g.Zero(kInt32)).output();
  v1::CacheAppend& scatter = g.Append(copied, g.Reshape(adjusted, {0, 1, 1, 1}),
                                      g.Input("entry_token", kInt32, {entries}));
  scatter.set_page_table(g.Input("entry_row", kInt32, {entries, {1}}));
  return g.Reshape(scatter.output(), {0, 0});
}

Uid Sample(Builder& g, Uid scores, const Builder::Size& rows) {
  v1::Sample& op = *g.Node().mutable_sample();
  op.set_logits(scores);
  op.set_temperature(g.Input("temperature", kFloat32, {rows}));
  op.set_top_k(g.Input("top_k", kInt32, {rows}));
  op.set_top_p(g.Input("top_p", kFloat32, {rows}));
  op.set_min_p(g.Input("min_p", kFloat32, {rows}));
  op.set_seed(g.Input("seed", kInt64, {rows}));
  op.set_offset(g.Input("position", kInt64, {rows}));
  op.set_tokens(g.Tensor(kInt32));
  return op.tokens();
}

// The planner runs this as one kernel.
Uid LogSumExp(Builder& g, Uid logits) {
  const Uid largest = g.ReduceRows(v1::REDUCE_MODE_MAX, logits);
  const Uid shifted = g.Pointwise(v1::POINTWISE_MODE_SUB, {logits, largest});
  const Uid sum = g.ReduceRows(v1::REDUCE_MODE_SUM, g.Pointwise(v1::POINTWISE_MODE_EXP, {shifted}));
  return g.Pointwise(v1::POINTWISE_MODE_ADD, {largest, g.Pointwise(v1::POINTWISE_MODE_LOG, {sum})});
}

}  // namespace

v1::Graph SamplerGraph(int64_t max_rows, int64_t vocabulary, DataType logits_type,
                       const SamplerFeatures& features) {
  Builder g;
  const Builder::Size rows = {max_rows, "rows"};
  const Uid logits = g.Input("logits", logits_type, {rows, {vocabulary}});
  const Uid scores = features.adjusts ? Adjust(g, logits, rows, vocabulary) : logits;
  const Uid tokens = g.Output("tokens", Sample(g, scores, rows));
  g.Output("drawn", g.Pointwise(v1::POINTWISE_MODE_IDENTITY, {tokens}, kInt32));
  const Uid indices =
      g.Pointwise(v1::POINTWISE_MODE_ADD, {g.Input("row_starts", kInt64, {rows}), tokens}, kInt64);
  g.Output("score", g.Take(scores, indices));

  if (features.logprobs) {
    g.Output("logit", g.Take(logits, indices));
    g.Output("log_sum_exp", LogSumExp(g, logits));
  }
  if (features.top_logprobs) {
    v1::TopK& op = *g.Node().mutable_top_k();
    op.set_x(logits);
    op.set_k(std::min<int64_t>(kMaxTopLogprobs, vocabulary));
    op.set_values(g.Output("top_logits", g.Tensor(kFloat32)));
    op.set_indices(g.Output("top_tokens", g.Tensor(kInt32)));
  }
  if (features.shows_logits) {
    g.Output("shown", g.Gather(logits, g.Input("shown_rows", kInt32, {{max_rows, "shown_count"}})));
  }
  return std::move(g).Finish();
}

}  // namespace kernelwire
