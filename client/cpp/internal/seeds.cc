#include "client/cpp/internal/seeds.h"

#include <cstdint>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "graph/ir/fresh_seed.h"

namespace kernelwire::client {
namespace {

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
    seed.set_name(absl::StrCat(kFreshSeedPrefix, uid - kFirstUid));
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

}  // namespace kernelwire::client
