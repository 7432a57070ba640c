#include "client/cpp/internal/seeds.h"

#include <cstdint>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"

namespace kernelwire::client {
namespace {

// As in the Python client, which leaves such values in the models that it saves.
constexpr std::string_view kNamePrefix = "kernelwire.fresh_seed.";
// Far from the uids that people write, so that no seed covers up a mistyped one.
constexpr int64_t kFirstUid = int64_t{1} << 52;

}  // namespace

void AddMissingSeeds(v1::Graph& graph) {
  absl::flat_hash_set<int64_t> taken;
  for (const v1::Tensor& tensor : graph.tensors()) taken.insert(tensor.uid());
  int64_t uid = kFirstUid;
  const auto add_seed = [&] {
    while (!taken.insert(uid).second) ++uid;
    v1::Tensor& seed = *graph.add_tensors();
    seed.set_uid(uid);
    seed.set_name(absl::StrCat(kNamePrefix, uid - kFirstUid));
    seed.mutable_value()->set_int64(0);
    seed.set_is_runtime_value(true);
    return uid;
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
}

std::vector<int64_t> TakeSeedInputs(v1::CompileResponse& compiled) {
  const auto is_seed = [](const v1::Tensor& input) {
    return input.name().starts_with(kNamePrefix);
  };
  std::vector<int64_t> uids;
  for (const v1::Tensor& input : compiled.inputs()) {
    if (is_seed(input)) uids.push_back(input.uid());
  }
  google::protobuf::erase_if(*compiled.mutable_inputs(), is_seed);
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
