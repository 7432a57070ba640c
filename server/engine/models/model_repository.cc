#include "server/engine/models/model_repository.h"

#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

absl::Status NotFound(std::string_view name) {
  return Refuse(Reason::kModelNotFound, "model",
                absl::StrCat("no model is named ", Quoted(name),
                             "; it is not in the server's --model_dir, or its log says why not"));
}

}  // namespace

void ModelRepository::Add(std::shared_ptr<Model> model) {
  const absl::MutexLock lock(mutex_);
  models_[model->name()].swap(model);
}

absl::Status ModelRepository::Remove(std::string_view name) {
  Models::node_type removed;  // Outlives the lock.
  const absl::MutexLock lock(mutex_);
  removed = models_.extract(std::string(name));
  return removed ? absl::OkStatus() : NotFound(name);
}

ModelRepository::Models ModelRepository::all() const {
  const absl::ReaderMutexLock lock(mutex_);
  return models_;
}

absl::StatusOr<std::shared_ptr<Model>> ModelRepository::Find(std::string_view name) const {
  const absl::ReaderMutexLock lock(mutex_);
  if (const auto found = models_.find(name); found != models_.end()) return found->second;
  return NotFound(name);
}

absl::StatusOr<std::shared_ptr<Model>> ModelRepository::FindToExecute(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, Find(name));
  if (model->generator() == nullptr) return model;
  return Refuse(Reason::kUnsupported, "model",
                absl::StrCat(Quoted(name), " is a language model; call Generate"));
}

absl::StatusOr<std::shared_ptr<Generator>> ModelRepository::FindGenerator(
    std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(name));
  if (model->generator() != nullptr) return model->generator();
  return Refuse(Reason::kUnsupported, "model",
                absl::StrCat(Quoted(name), " is no language model; call Execute"));
}

absl::StatusOr<v1::CompileResponse> ModelRepository::Describe(
    const v1::CompileRequest& request) const {
  if (request.has_graph()) {
    return Refuse(Reason::kInvalidValue, "model", "the request has a model and a graph; send one");
  }
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(request.model()));
  ABSL_ASSIGN_OR_RETURN(
      v1::CompileResponse response,
      DescribePlan(model->bound()->named(), model->inputs(), model->WeightSizes(), request));
  response.set_cache_hit(true);
  return response;
}

absl::StatusOr<v1::GetModelResponse> ModelRepository::Describe(
    const v1::GetModelRequest& request) const {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(request.model()));
  v1::GetModelResponse response;
  if (model->generator() != nullptr) *response.mutable_generation() = model->generator()->info();
  if (request.return_files()) {
    response.mutable_files()->insert(model->files().begin(), model->files().end());
  }
  return response;
}

void ModelRepository::Execute(std::unique_ptr<Call> call, Bindings::FindResident find) {
  const absl::StatusOr<std::shared_ptr<Model>> found = FindToExecute(call->request.model());
  if (!found.ok()) return call->Fail(found.status());
  Model& model = **found;
  const bool wants_timings = call->request.return_timings();
  call->request.set_return_timings(true);  // For the statistics.
  call->plan = plans_.Reuse(model.bound());

  const absl::Status bound = executor_.Bind(*call, find);
  const Sizes sizes = bound.ok() ? call->execution->sizes() : Sizes();
  call->done = model.Counting(call->admitted, sizes, wants_timings, std::move(call->done));
  if (!bound.ok()) return call->Fail(bound);
  executor_.Prepare(std::move(call), [this, model = *found](std::unique_ptr<Call> ready) {
    BatchOrSubmit(*model, std::move(ready));
  });
}

void ModelRepository::BatchOrSubmit(const Model& model, std::unique_ptr<Call> call) {
  Batcher* const batcher = model.batcher();
  std::optional<BatchLayout::Member> member;
  if (batcher != nullptr) {
    member = batcher->layout().AsMember(call->execution->request(), call->execution->sizes());
  }
  if (!member) return executor_.Submit(*call, std::move(call->done));

  Batcher::Call waiting{.caller = call->caller,
                        .admitted = call->admitted,
                        .member = *std::move(member),
                        .done = std::move(call->done)};
  waiting.run_alone = [this, call = std::move(call)](Batcher::Answer done) {
    executor_.Submit(*call, std::move(done));
  };
  batcher->Submit(std::move(waiting));
}

void ModelRepository::DropCancelled() {
  for (const auto& [name, model] : all()) {
    if (model->batcher() != nullptr) model->batcher()->DropCancelled();
  }
}

}  // namespace kernelwire
