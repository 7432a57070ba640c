#include "server/rpc/services/gateway_state.h"

#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

absl::StatusOr<std::string> OnlyCandidate(const ModelRepository& models) {
  std::vector<std::string> names;
  for (const auto& [name, model] : models.all()) {
    if (model->generator() != nullptr) names.push_back(name);
  }
  if (names.size() == 1) return names[0];
  return Refuse(
      Reason::kModelNotLoaded, "",
      absl::StrCat("the server has ", names.size(),
                   " language models; the gateway needs one, or --gateway_model to name it"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> GatewayState::FindModel(
    const ModelRepository& models) {
  const absl::MutexLock lock(mutex_);
  if (model_name_.empty()) {
    ABSL_ASSIGN_OR_RETURN(model_name_, OnlyCandidate(models));
  }
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Model> model, models.Find(model_name_));
  if (model->generator() != nullptr) return model;
  return Refuse(Reason::kModelNotLoaded, "",
                absl::StrCat(Quoted(model_name_), " is no language model"));
}

GatewayState::Requests::iterator GatewayState::Add(Key key, std::stop_source stop) {
  const absl::MutexLock lock(mutex_);
  return requests_.emplace(std::move(key), std::move(stop));
}

void GatewayState::Remove(Requests::iterator request) {
  const absl::MutexLock lock(mutex_);
  requests_.erase(request);
}

void GatewayState::Abort(const Key& key) {
  std::vector<std::stop_source> found;
  {
    const absl::MutexLock lock(mutex_);
    for (auto [each, end] = requests_.equal_range(key); each != end; ++each) {
      found.push_back(each->second);
    }
  }
  for (std::stop_source& stop : found) stop.request_stop();  // It may end up in Remove.
}

}  // namespace kernelwire
