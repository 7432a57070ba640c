#include "server/engine/models/model_loader.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "server/engine/generate/cache_layout.h"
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

absl::StatusOr<std::shared_ptr<Model>> ModelLoader::Load(const std::string& name,
                                                         ModelFolder folder,
                                                         const Followers& followers) {
  v1::SavedModel& saved = folder.saved;
  if (saved.has_generation()) {
    ABSL_ASSIGN_OR_RETURN(*saved.mutable_graph(), WithTokenFeed(saved.graph(), saved.generation()));
  }
  ABSL_ASSIGN_OR_RETURN(Compiled compiled, context_.plans.Compile(/*tenant=*/"", saved.graph()));
  const std::optional<SymbolId> batch_dim =
      FindSymbol(*compiled.named.graph, saved.graph().batch_dim_name());
  const auto upload = [this](ResidentTensor tensor, ReadChunk read) {
    return UploadWeight(std::move(tensor), read);
  };
  ABSL_ASSIGN_OR_RETURN(auto bound,
                        BindWeights(std::move(compiled.named), saved, folder.entries, upload));
  auto model = std::make_shared<Model>(name, std::move(bound), batch_dim, std::move(folder.files));
  ABSL_ASSIGN_OR_RETURN(const std::string how,
                        saved.has_generation() ? AddGenerator(*model, saved.generation(), followers)
                                               : AddBatcher(*model, saved));
  LOG(INFO) << "model " << name << " is served " << how;
  return model;
}

absl::StatusOr<std::string> ModelLoader::AddGenerator(Model& model,
                                                      const v1::Generation& generation,
                                                      const Followers& followers) {
  ABSL_ASSIGN_OR_RETURN(Contract contract, Contract::Check(*model.bound(), generation));
  const MemoryPool& memory = executor_.pool().memory();
  const int64_t reserve_bytes = std::min(memory.max_resident_bytes(), memory.max_bytes()) / 100 *
                                options_.cache_reserve_percent;
  const int64_t room_bytes =
      (memory.free_resident_bytes() - reserve_bytes - followers.weight_bytes) /
      (std::max<int64_t>(followers.language_models, 0) + 1);
  ABSL_ASSIGN_OR_RETURN(std::vector<ResidentTensor> layout,
                        LayOutCache(contract, executor_.device().kind, room_bytes));
  Generator::Tensors cache;
  for (ResidentTensor& described : layout) {
    ABSL_ASSIGN_OR_RETURN(cache.emplace_back(), Allocate(std::move(described)));
    const Cost cost = {.bytes = static_cast<double>(cache.back()->size_bytes())};
    ABSL_RETURN_IF_ERROR(Await(executor_, [&](StatusDone done) {
      executor_.scheduler().Submit({}, ZeroJob(cache.back()), cost, std::move(done));
    }));
  }
  // Its steps queue for the device as one more tenant's work.
  model.set_generator(std::make_shared<Generator>(context_, absl::StrCat("model ", model.name()),
                                                  std::move(contract), model.bound(),
                                                  std::move(cache)));
  ABSL_RETURN_IF_ERROR(Await(executor_, [&](StatusDone done) {
    model.generator()->WarmUp(
        [this, done = std::move(done)]() mutable { done(executor_.health()); });
  }));
  const v1::GenerationInfo& info = model.generator()->info();
  return absl::StrCat("with a KV cache of ", info.cache_tokens(),
                      " tokens, for sequences of up to ", info.max_length());
}

absl::StatusOr<std::string> ModelLoader::AddBatcher(Model& model, const v1::SavedModel& saved) {
  ABSL_RETURN_IF_ERROR(CheckNames(model));
  absl::StatusOr<BatchLayout> layout = BatchLayout::Create(*model.bound(), saved);
  if (!layout.ok() && !absl::IsUnimplemented(layout.status())) return layout.status();
  if (!options_.batching) layout = absl::UnimplementedError("--batching is off");
  if (layout.ok()) {
    auto run = [this, &model](const Caller& caller, Caller::Clock::time_point admitted,
                              v1::ExecuteRequest request, Batcher::Answer done) {
      auto count = [&model,
                    done = std::move(done)](absl::StatusOr<v1::ExecuteResponse> reply) mutable {
        if (reply.ok()) model.CountMergedLaunch();
        done(std::move(reply));
      };
      ExecuteInternal(model, {caller, std::move(request), std::move(count), admitted});
    };
    model.set_batcher(std::make_shared<Batcher>(*layout, options_.max_batch_launches,
                                                context_.workers, executor_.call_times().queue,
                                                std::move(run)));
  }
  ABSL_RETURN_IF_ERROR(WarmUp(model));
  return layout.ok() ? "with batching"
                     : absl::StrCat("without batching: ", layout.status().message());
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> ModelLoader::Allocate(
    ResidentTensor described) {
  ABSL_ASSIGN_OR_RETURN(described.buffer, executor_.pool().Allocate(described.size_bytes()));
  return std::make_shared<const ResidentTensor>(std::move(described));
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> ModelLoader::UploadWeight(
    ResidentTensor described, ReadChunk read) {
  ABSL_ASSIGN_OR_RETURN(auto tensor, Allocate(std::move(described)));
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

absl::Status ModelLoader::WarmUp(const Model& model) {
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

void ModelLoader::ExecuteInternal(const Model& model, Call call) {
  call.request.set_return_timings(true);
  call.plan = context_.plans.Reuse(model.bound());
  executor_.Execute(std::make_unique<Call>(std::move(call)));
}

}  // namespace kernelwire
