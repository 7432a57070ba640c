#include "server/engine/models/model_repository.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "graph/validate/fault.h"
#include "server/engine/models/warm_up.h"
#include "server/engine/tensors/transfers.h"

namespace kernelwire {
namespace {

constexpr int64_t kWeightChunkBytes = int64_t{4} << 20;
constexpr absl::Duration kPollPeriod = absl::Microseconds(50);

// Calls `start` with a StatusDone, and does what the server's threads otherwise do until it has
// run.
template <typename Start>
absl::Status Await(Executor& executor, Start start) {
  absl::Status result;
  absl::Notification finished;
  start([&](absl::Status status) {
    result = std::move(status);
    finished.Notify();
  });
  while (!finished.WaitForNotificationWithTimeout(kPollPeriod)) executor.Poll();
  return result;
}

absl::Status CheckNames(const Model& model) {
  for (const std::span<const TensorId> tensors : {model.inputs(), model.outputs()}) {
    for (const TensorId tensor : tensors) {
      if (!model.graph().descriptor(tensor).name().empty()) continue;
      return absl::InvalidArgumentError(absl::StrCat("the tensor with ",
                                                     model.graph().TensorLabel(tensor),
                                                     " needs a name, for calls to use"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ModelRepository::Load(const std::string& name, const v1::SavedModel& saved,
                                   const WeightEntries& entries) {
  ABSL_ASSIGN_OR_RETURN(Compiled compiled, plans_.Compile(/*tenant=*/"", saved.graph()));
  const std::optional<SymbolId> batch_dim =
      FindSymbol(*compiled.named.graph, saved.graph().batch_dim_name());
  const auto upload = [this](ResidentTensor tensor, ReadChunk read) {
    return UploadWeight(std::move(tensor), read);
  };
  ABSL_ASSIGN_OR_RETURN(auto bound, BindWeights(std::move(compiled.named), saved, entries, upload));
  auto model = std::make_unique<Model>(name, bound, batch_dim);
  ABSL_RETURN_IF_ERROR(CheckNames(*model));

  absl::StatusOr<BatchLayout> layout = BatchLayout::Create(*bound, saved);
  if (!layout.ok() && !absl::IsUnimplemented(layout.status())) return layout.status();
  if (!options_.batching) layout = absl::UnimplementedError("--batching is off");
  if (layout.ok()) {
    auto run = [this, &model = *model](const Caller& caller, Caller::Clock::time_point admitted,
                                       v1::ExecuteRequest request, Batcher::Answer done) {
      auto count = [&model,
                    done = std::move(done)](absl::StatusOr<v1::ExecuteResponse> reply) mutable {
        if (reply.ok()) model.CountMergedLaunch();
        done(std::move(reply));
      };
      ExecuteInternal(model, {caller, std::move(request), std::move(count), admitted});
    };
    model->set_batcher(std::make_unique<Batcher>(*layout, options_.max_batch_launches, workers_,
                                                 executor_.call_times().queue, std::move(run)));
  }
  ABSL_RETURN_IF_ERROR(WarmUp(*model));

  LOG(INFO) << "model " << name << " is served "
            << (layout.ok() ? "with batching" : "without batching: ") << layout.status().message();
  models_.emplace(name, std::move(model));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> ModelRepository::UploadWeight(
    ResidentTensor described, ReadChunk read) {
  ABSL_ASSIGN_OR_RETURN(described.buffer, executor_.pool().Allocate(described.size_bytes()));
  auto tensor = std::make_shared<const ResidentTensor>(std::move(described));
  const int64_t chunk_bytes = std::min(kWeightChunkBytes, executor_.pool().staging().max_bytes());
  for (int64_t offset = 0; offset < tensor->size_bytes(); offset += chunk_bytes) {
    ABSL_ASSIGN_OR_RETURN(absl::Cord chunk,
                          read(std::min(chunk_bytes, tensor->size_bytes() - offset)));
    ABSL_RETURN_IF_ERROR(Await(executor_, [&](StatusDone done) {
      executor_.scheduler().Submit({}, WriteJob(tensor, offset, std::move(chunk)), {},
                                   std::move(done));
    }));
  }
  return tensor;
}

absl::Status ModelRepository::WarmUp(const Model& model) {
  for (v1::ExecuteRequest& request : WarmUpCalls(model)) {
    const absl::Status status = Await(executor_, [&](StatusDone done) {
      auto ended = [done = std::move(done)](const auto& reply) mutable { done(reply.status()); };
      ExecuteInternal(model, {.request = std::move(request), .done = std::move(ended)});
    });
    // Zeros may be no valid data, and these sizes may be beyond the limits. Calls can do better.
    const bool is_harmless = absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status);
    if (!status.ok() && !is_harmless) return status;
    // A CPU has no kernels to load, and the larger calls would be slow.
    if (executor_.device().kind == DeviceKind::kCpu) break;
  }
  return absl::OkStatus();
}

absl::StatusOr<Model*> ModelRepository::Find(std::string_view name) const {
  if (const auto found = models_.find(name); found != models_.end()) return found->second.get();
  return Refuse(Reason::kModelNotFound, "model",
                absl::StrCat("no model is named ", Quoted(name),
                             "; it is not in the server's --model_dir, or its log says why not"));
}

absl::StatusOr<v1::CompileResponse> ModelRepository::Describe(
    const v1::CompileRequest& request) const {
  if (request.has_graph()) {
    return Refuse(Reason::kInvalidValue, "model", "the request has a model and a graph; send one");
  }
  ABSL_ASSIGN_OR_RETURN(const Model* const model, Find(request.model()));
  ABSL_ASSIGN_OR_RETURN(
      v1::CompileResponse response,
      DescribePlan(model->bound()->named(), model->inputs(), model->WeightSizes(), request));
  response.set_cache_hit(true);
  return response;
}

void ModelRepository::Execute(std::unique_ptr<Call> call, Bindings::FindResident find) {
  const absl::StatusOr<Model*> found = Find(call->request.model());
  if (!found.ok()) return call->Fail(found.status());
  Model& model = **found;
  const bool wants_timings = call->request.return_timings();
  call->request.set_return_timings(true);  // For the statistics.
  call->plan = plans_.Reuse(model.bound());

  const absl::Status bound = executor_.Bind(*call, find);
  const Sizes sizes = bound.ok() ? call->execution->sizes() : Sizes();
  call->done = model.Counting(call->admitted, sizes, wants_timings, std::move(call->done));
  if (!bound.ok()) return call->Fail(bound);
  executor_.Prepare(std::move(call), [this, &model](std::unique_ptr<Call> ready) {
    BatchOrSubmit(model, std::move(ready));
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

void ModelRepository::ExecuteInternal(const Model& model, Call call) {
  call.request.set_return_timings(true);
  call.plan = plans_.Reuse(model.bound());
  executor_.Execute(std::make_unique<Call>(std::move(call)));
}

void ModelRepository::DropCancelled() {
  for (const auto& [name, model] : models_) {
    if (model->batcher() != nullptr) model->batcher()->DropCancelled();
  }
}

}  // namespace kernelwire
