#pragma once

#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/models/model_repository.h"

namespace kernelwire {

// What the gateway's RPCs share: the model that they mean, and the requests that Abort can reach.
// Thread-safe.
class GatewayState {
 public:
  using Key = std::pair<std::string, std::string>;  // A tenant and a request's id.
  using Requests = std::multimap<Key, std::stop_source>;

  // Without a name, the model is the only language model when the gateway first asks. That
  // choice stays, since the gateway keeps the model's tokenizer.
  explicit GatewayState(std::string model_name) : model_name_(std::move(model_name)) {}

  absl::StatusOr<std::shared_ptr<const Model>> FindModel(const ModelRepository& models);

  Requests::iterator Add(Key key, std::stop_source stop);
  void Remove(Requests::iterator request);
  void Abort(const Key& key);

 private:
  absl::Mutex mutex_;
  std::string model_name_ ABSL_GUARDED_BY(mutex_);
  Requests requests_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
