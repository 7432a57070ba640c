#include "server/engine/generate/sampler_graph.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>

#include "graph/ir/data_type.h"
#include "server/engine/generate/generate_call.h"

namespace kernelwire {
namespace {

struct Size {
  int64_t most;
  std::string name;
};

// Returns its uid. An output needs no sizes.
int64_t AddTensor(v1::Graph& graph, std::string_view name, DataType type,
                  std::initializer_list<Size> sizes = {}) {
  v1::Tensor& tensor = *graph.add_tensors();
  tensor.set_uid(graph.tensors_size() - 1);
  tensor.set_name(name);
  tensor.set_data_type(ToProto(type));
  for (const Size& size : sizes) {
    tensor.add_dims(size.most);
    tensor.add_dim_names(size.name);
  }
  return tensor.uid();
}

}  // namespace

v1::Graph SamplerGraph(int64_t max_rows, int64_t vocabulary, DataType logits_type,
                       const SamplerFeatures& features) {
  using enum DataType;
  v1::Graph graph;
  graph.set_compute_data_type(v1::DATA_TYPE_FLOAT32);
  const Size rows = {max_rows, "rows"};

  v1::Sample& sample = *graph.add_nodes()->mutable_sample();
  sample.set_logits(AddTensor(graph, "logits", logits_type, {rows, {vocabulary}}));
  sample.set_temperature(AddTensor(graph, "temperature", kFloat32, {rows}));
  sample.set_top_k(AddTensor(graph, "top_k", kInt32, {rows}));
  sample.set_top_p(AddTensor(graph, "top_p", kFloat32, {rows}));
  sample.set_min_p(AddTensor(graph, "min_p", kFloat32, {rows}));
  sample.set_seed(AddTensor(graph, "seed", kInt64, {rows}));
  sample.set_offset(AddTensor(graph, "position", kInt64, {rows}));
  sample.set_tokens(AddTensor(graph, "tokens", kInt32));
  sample.set_scores(AddTensor(graph, "scores", kFloat32));
  if (features.adjusts) {
    const Size entries = {max_rows * vocabulary, "entries"};
    sample.set_entry_offsets(
        AddTensor(graph, "entry_offsets", kInt64, {{max_rows + 1, "rows + 1"}}));
    sample.set_entry_tokens(AddTensor(graph, "entry_tokens", kInt32, {entries}));
    sample.set_bias(AddTensor(graph, "bias", kFloat32, {entries}));
    sample.set_factor(AddTensor(graph, "factor", kFloat32, {entries}));
    sample.set_penalty(AddTensor(graph, "penalty", kFloat32, {entries}));
  }
  if (features.logprobs) sample.set_logprobs(AddTensor(graph, "logprobs", kFloat32));
  if (features.top_logprobs) {
    sample.set_top_count(std::min<int64_t>(kMaxTopLogprobs, vocabulary));
    sample.set_top_tokens(AddTensor(graph, "top_tokens", kInt32));
    sample.set_top_logprobs(AddTensor(graph, "top_logprobs", kFloat32));
  }

  v1::Node& copy = *graph.add_nodes();
  copy.set_compute_data_type(v1::DATA_TYPE_INT64);
  copy.mutable_pointwise()->set_mode(v1::POINTWISE_MODE_IDENTITY);
  copy.mutable_pointwise()->add_inputs(sample.tokens());
  copy.mutable_pointwise()->set_output(AddTensor(graph, "drawn", kInt32));

  if (features.shows_logits) {
    v1::Gather& gather = *graph.add_nodes()->mutable_gather();
    gather.set_data(sample.logits());
    gather.set_indices(AddTensor(graph, "shown_rows", kInt32, {{max_rows, "shown_count"}}));
    gather.set_output(AddTensor(graph, "shown", logits_type));
  }
  return graph;
}

}  // namespace kernelwire
