#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/execution/executor.h"
#include "server/engine/models/model.h"
#include "server/engine/plans/plan_store.h"

namespace kernelwire {

// The saved models that the server has loaded, by name. Every tenant may call them, and their
// weights belong to no lease. Thread-safe, and never blocks.
class ModelRepository {
 public:
  using Models = std::map<std::string, std::shared_ptr<Model>, std::less<>>;

  ModelRepository(PlanStore& plans, Executor& executor) : plans_(plans), executor_(executor) {}

  // Replaces any model of its name. The calls in progress on that one finish, as after Remove.
  void Add(std::shared_ptr<Model> model);
  absl::Status Remove(std::string_view name);
  Models all() const;

  absl::StatusOr<std::shared_ptr<Model>> Find(std::string_view name) const;
  // These two refuse the other kind of model.
  absl::StatusOr<std::shared_ptr<Model>> FindToExecute(std::string_view name) const;
  absl::StatusOr<std::shared_ptr<Generator>> FindGenerator(std::string_view name) const;

  // The signature and the explanation of the request's model. It may have to plan a variant.
  absl::StatusOr<v1::CompileResponse> Describe(const v1::CompileRequest& request) const;
  absl::StatusOr<v1::GetModelResponse> Describe(const v1::GetModelRequest& request) const;

  // Like Executor::Execute, for a call that names a model. The call counts in the model's
  // statistics, and may wait in its Batcher to share a launch.
  void Execute(std::unique_ptr<Call> call, Bindings::FindResident find);
  void DropCancelled();

 private:
  void BatchOrSubmit(const Model& model, std::unique_ptr<Call> call);

  PlanStore& plans_;
  Executor& executor_;

  mutable absl::Mutex mutex_;
  Models models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
