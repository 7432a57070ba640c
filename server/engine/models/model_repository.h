#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "server/engine/execution/executor.h"
#include "server/engine/models/model.h"
#include "server/engine/models/weights.h"
#include "server/engine/plans/plan_store.h"

namespace kernelwire {

// The saved models that the server has loaded, by name. Every tenant may call them, and their
// weights belong to no lease. Once loading is over it is thread-safe, and never blocks.
class ModelRepository {
 public:
  struct Options {
    bool batching;
    int64_t max_batch_launches;  // See Batcher.
  };
  using Models = std::map<std::string, std::unique_ptr<Model>, std::less<>>;

  ModelRepository(PlanStore& plans, Executor& executor, TaskQueue& workers, Options options)
      : plans_(plans), executor_(executor), workers_(workers), options_(options) {}

  // Compiles, uploads and warms up a model. It blocks, and is only for before the first call.
  absl::Status Load(const std::string& name, const v1::SavedModel& saved,
                    const WeightEntries& entries);
  absl::StatusOr<Model*> Find(std::string_view name) const;
  const Models& all() const { return models_; }
  // The signature and the explanation of the request's model. It may have to plan a variant.
  absl::StatusOr<v1::CompileResponse> Describe(const v1::CompileRequest& request) const;

  // Like Executor::Execute, for a call that names a model. The call counts in the model's
  // statistics, and may wait in its Batcher to share a launch.
  void Execute(std::unique_ptr<Call> call, Bindings::FindResident find);
  void DropCancelled();

 private:
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> UploadWeight(ResidentTensor described,
                                                                     ReadChunk read);
  absl::Status WarmUp(const Model& model);
  void BatchOrSubmit(const Model& model, std::unique_ptr<Call> call);
  // For a merged batch or a warm-up, which needs no admission.
  void ExecuteInternal(const Model& model, Call call);

  PlanStore& plans_;
  Executor& executor_;
  TaskQueue& workers_;
  const Options options_;
  Models models_;
};

}  // namespace kernelwire
