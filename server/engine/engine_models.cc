// Loads saved models, and tells about them.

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
#include "server/engine/engine.h"
#include "server/engine/models/model.h"
#include "server/engine/models/warm_up.h"
#include "server/engine/tensors/transfers.h"

namespace kernelwire {
namespace {

constexpr int64_t kWeightChunkBytes = int64_t{4} << 20;
constexpr absl::Duration kPollPeriod = absl::Microseconds(50);

// Calls `start` with a StatusDone, and does what the server's threads otherwise do until it has
// run.
template <typename Start>
absl::Status Await(Engine& engine, Start start) {
  absl::Status result;
  absl::Notification finished;
  start([&](absl::Status status) {
    result = std::move(status);
    finished.Notify();
  });
  while (!finished.WaitForNotificationWithTimeout(kPollPeriod)) engine.Poll();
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

absl::Status Engine::LoadModel(const std::string& name, const v1::SavedModel& saved,
                               const WeightEntries& entries) {
  ABSL_ASSIGN_OR_RETURN(Compiled compiled, compiler_.Compile(/*tenant=*/"", saved.graph()));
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
      ExecuteOwn(model, caller, admitted, std::move(request), std::move(done));
    };
    model->set_batcher(std::make_unique<Batcher>(*layout, options_.max_batch_launches,
                                                 copy_threads_, call_times_.queue, std::move(run)));
  }
  ABSL_RETURN_IF_ERROR(WarmUp(*model));

  LOG(INFO) << "model " << name << " is served "
            << (layout.ok() ? "with batching" : "without batching: ") << layout.status().message();
  models_.emplace(name, std::move(model));
  return absl::OkStatus();
}

absl::StatusOr<Engine::Tensor> Engine::UploadWeight(ResidentTensor described, ReadChunk read) {
  ABSL_ASSIGN_OR_RETURN(described.buffer, pool_->Allocate(described.size_bytes()));
  Tensor tensor = std::make_shared<const ResidentTensor>(std::move(described));
  const int64_t chunk_bytes = std::min(kWeightChunkBytes, options_.pool.max_staging_bytes);
  for (int64_t offset = 0; offset < tensor->size_bytes(); offset += chunk_bytes) {
    ABSL_ASSIGN_OR_RETURN(absl::Cord chunk,
                          read(std::min(chunk_bytes, tensor->size_bytes() - offset)));
    ABSL_RETURN_IF_ERROR(Await(*this, [&](StatusDone done) {
      scheduler_.Submit({}, WriteJob(tensor, offset, std::move(chunk)), {}, std::move(done));
    }));
  }
  return tensor;
}

absl::Status Engine::WarmUp(Model& model) {
  for (v1::ExecuteRequest& request : WarmUpCalls(model)) {
    const absl::Status status = Await(*this, [&](StatusDone done) {
      ExecuteOwn(
          model, {}, Caller::Clock::now(), std::move(request),
          [done = std::move(done)](const absl::StatusOr<v1::ExecuteResponse>& reply) mutable {
            done(reply.status());
          });
    });
    // Zeros may be no valid data, and these sizes may be beyond the limits. Calls can do better.
    const bool is_excused = absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status);
    if (!status.ok() && !is_excused) return status;
    // A CPU has no kernels to load, and the larger calls would be slow.
    if (device_.kind == DeviceKind::kCpu) break;
  }
  model.ResetStatistics();
  return absl::OkStatus();
}

absl::StatusOr<Model*> Engine::FindModel(std::string_view name) const {
  if (const auto found = models_.find(name); found != models_.end()) return found->second.get();
  return Refuse(Reason::kModelNotFound, "model",
                absl::StrCat("no model is named ", Quoted(name),
                             "; it is not in the server's --model_dir, or its log says why not"));
}

absl::StatusOr<v1::CompileResponse> Engine::DescribeModel(const v1::CompileRequest& request) const {
  if (request.has_graph()) {
    return Refuse(Reason::kInvalidValue, "model", "the request has a model and a graph; send one");
  }
  ABSL_ASSIGN_OR_RETURN(const Model* const model, FindModel(request.model()));
  ABSL_ASSIGN_OR_RETURN(
      v1::CompileResponse response,
      DescribePlan(model->bound()->named(), model->inputs(), model->WeightSizes(), request));
  response.set_cache_hit(true);
  return response;
}

}  // namespace kernelwire
