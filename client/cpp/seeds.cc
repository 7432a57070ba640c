#include "client/cpp/seeds.h"

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "graph/operands.h"

namespace kernelwire::client {

std::vector<int64_t> AddMissingSeeds(v1::Graph& graph) {
  // A uid that only a node names is a fault, which a seed must not cover up.
  absl::flat_hash_set<int64_t> taken;
  for (const v1::Tensor& tensor : graph.tensors()) taken.insert(tensor.uid());
  for (const v1::Node& node : graph.nodes()) {
    for (const Operand& operand : OperandsOf(node)) taken.insert(operand.tensor);
  }

  std::vector<int64_t> uids;
  const auto add_seed = [&] {
    int64_t uid = uids.empty() ? 1 : uids.back() + 1;
    while (taken.contains(uid)) ++uid;
    v1::Tensor& seed = *graph.add_tensors();
    seed.set_uid(uid);
    seed.set_data_type(v1::DATA_TYPE_INT64);
    seed.add_dims(1);
    seed.set_is_runtime_value(true);
    return uids.emplace_back(uid);
  };
  for (v1::Node& node : *graph.mutable_nodes()) {
    if (node.sample().has_temperature() && !node.sample().has_seed()) {
      node.mutable_sample()->set_seed(add_seed());
    }
    const v1::Attention& attention = node.attention();
    if (attention.training() && attention.dropout() > 0 && !attention.has_dropout_seed()) {
      node.mutable_attention()->set_dropout_seed(add_seed());
    }
  }
  return uids;
}

void BindFreshSeeds(std::span<const int64_t> uids, v1::ExecuteRequest& request) {
  for (const int64_t uid : uids) {
    thread_local std::random_device entropy;
    v1::Binding& binding = *request.add_bindings();
    binding.set_uid(uid);
    binding.mutable_scalar()->set_int64(std::uniform_int_distribution<int64_t>()(entropy));
  }
}

}  // namespace kernelwire::client
