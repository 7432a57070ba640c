#include <algorithm>
#include <utility>

#include "graph/validate/fault.h"
#include "server/engine/engine.h"
#include "server/engine/models/model_dir.h"

namespace kernelwire {
namespace {

// Of copying a large tokenizer.
constexpr Seconds kGetModelTime{0.01};

}  // namespace

absl::Status Engine::LoadModels(const std::atomic<bool>& stopping) {
  if (options_.model_dir.empty()) return absl::OkStatus();
  return LoadModelDir(options_.model_dir, loader_, models_, stopping);
}

template <typename Response>
void Engine::Administer(const Caller& caller, absl::AnyInvocable<absl::Status()> change,
                        Done<Response> done) {
  const auto is_caller = [&](const std::string& name) {
    return name == "*" || name == caller.tenant;
  };
  if (std::ranges::none_of(options_.model_admins, is_caller)) {
    return done(Refuse(Reason::kPermissionDenied, "",
                       "only the tenants in the server's --model_admins load and unload models"));
  }
  if (!admission_.Admit(caller.tenant, {}, done)) return;
  loader_thread_.Post([caller, change = std::move(change), done = std::move(done)]() mutable {
    absl::Status status = caller.GivenUp();
    if (status.ok()) status = change();
    status.ok() ? done(Response()) : done(std::move(status));
  });
}

void Engine::LoadModel(const Caller& caller, v1::LoadModelRequest request,
                       Done<v1::LoadModelResponse> done) {
  auto load = [this, request = std::move(request)] {
    return LoadFromModelDir(options_.model_dir, request.model(), loader_, models_);
  };
  Administer(caller, std::move(load), std::move(done));
}

void Engine::UnloadModel(const Caller& caller, v1::UnloadModelRequest request,
                         Done<v1::UnloadModelResponse> done) {
  auto unload = [this, request = std::move(request)] { return models_.Remove(request.model()); };
  Administer(caller, std::move(unload), std::move(done));
}

void Engine::GetModel(const Caller& caller, v1::GetModelRequest request,
                      Done<v1::GetModelResponse> done) {
  if (!admission_.Admit(caller.tenant, {}, done)) return;
  auto describe = [this, request = std::move(request)] { return models_.Describe(request); };
  compile_threads_.Run(caller, kGetModelTime, std::move(describe), std::move(done));
}

}  // namespace kernelwire
