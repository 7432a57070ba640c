#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/device.h"
#include "server/engine/admission/admission.h"
#include "server/engine/caller.h"
#include "server/engine/execution/executor.h"
#include "server/engine/generate/generator.h"
#include "server/engine/models/model_loader.h"
#include "server/engine/models/model_repository.h"
#include "server/engine/plans/plan_store.h"
#include "server/engine/tensors/tensor_store.h"

namespace kernelwire {

// The service without its transport. The engine admits a call and hands it to the parts that own
// the state, each of which it passes once:
//
//   Admission -+- a graph or its id --> PlanStore --------+--> Executor --> device
//              +- a bound plan -------> TensorStore ------+
//              +- a saved model ------> ModelRepository --+
//
// A Generate call goes to the Generator of its bound plan or model instead. Work that the server
// starts itself, such as a merged batch or a step of generation, goes straight to the Executor.
//
// Thread-safe, and never blocks. No thread watches the device: whoever starts a call goes on to
// poll the executor until the engine is idle.
class Engine {
 public:
  struct Options {
    Limits limits;
    StreamPool::Options pool;
    PlanOptions plan;
    int compile_threads = 4;
    int copy_threads = 4;
    std::string model_dir;
    std::vector<std::string> model_admins;  // Tenants, or "*" for all.
    ModelLoader::Options models;
    bool speculation = true;
    Seconds watchdog{0};  // See Scheduler::CheckProgress. 0 turns it off.
    std::string version;
    std::string route;
    LeaseTable::Clock clock = std::chrono::steady_clock::now;
  };

  // The device must outlive the engine, which must be idle when it is destroyed.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Device& device, Options options);

  void Compile(const Caller& caller, v1::CompileRequest request, Done<v1::CompileResponse> done);
  void Bind(const Caller& caller, v1::BindRequest request, Done<v1::BindResponse> done);
  void Execute(const Caller& caller, v1::ExecuteRequest request, Done<v1::ExecuteResponse> done);
  // Execute, for a stream of calls. `pins` may be null, and is in use until `ordered` runs.
  void ExecuteInOrder(const Caller& caller, v1::ExecuteRequest request, PinnedPlans* pins,
                      Call::Ordered ordered, Done<v1::ExecuteResponse> done);
  void Generate(const Caller& caller, v1::GenerateRequest request, Emit emit, StatusDone done);
  void Allocate(const Caller& caller, v1::AllocateRequest request, Done<v1::AllocateResponse> done);
  absl::StatusOr<v1::OpenLeaseResponse> OpenLease(const Caller& caller,
                                                  const v1::OpenLeaseRequest& request);
  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(const Caller& caller,
                                                          const v1::GetServerInfoRequest& request);

  // Loads every model in model_dir, unless `stopping` is set meanwhile. It blocks.
  absl::Status LoadModels(const std::atomic<bool>& stopping);
  void LoadModel(const Caller& caller, v1::LoadModelRequest request,
                 Done<v1::LoadModelResponse> done);
  void UnloadModel(const Caller& caller, v1::UnloadModelRequest request,
                   Done<v1::UnloadModelResponse> done);
  void GetModel(const Caller& caller, v1::GetModelRequest request, Done<v1::GetModelResponse> done);

  // Ends expired leases and cancelled calls, and answers every call once the device is lost or
  // hangs. To be called about ten times a second.
  void RunHousekeeping();
  // Refuses new work from now on, except on what open leases own.
  void Drain();
  // Refuses all new work from now on. What was admitted still finishes.
  void Close();
  bool idle() const { return admission_.idle(); }
  // OK until the device is lost.
  absl::Status health() const { return executor_.health(); }

  const Options& options() const { return options_; }
  Admission& admission() { return admission_; }
  TensorStore& tensors() { return tensors_; }
  ModelRepository& models() { return models_; }
  ModelLoader& loader() { return loader_; }
  const GenerationMetrics& generation_metrics() const { return generation_metrics_; }
  Executor& executor() { return executor_; }
  // For host work that would hold up an RPC thread: compiling, and parsing a large request.
  FairThreads& compile_threads() { return compile_threads_; }

 private:
  Engine(const Device& device, Options options, std::unique_ptr<StreamPool> pool);

  // Hands an admitted call to the model that it names, or with its plan to the executor.
  void Dispatch(std::unique_ptr<Call> call, PinnedPlans* pins);
  // Runs `change` on the loader's thread, if the caller may change the models.
  template <typename Response>
  void Administer(const Caller& caller, absl::AnyInvocable<absl::Status()> change,
                  Done<Response> done);

  const Options options_;
  Executor executor_;
  Admission admission_;
  PlanStore plans_;
  GenerationMetrics generation_metrics_;
  const Generator::Context generation_;
  TensorStore tensors_;
  ModelLoader loader_;
  ModelRepository models_;
  // The parts share these. They come last, so that they stop before any part is destroyed.
  TaskQueue copy_threads_;
  FairThreads compile_threads_;
  TaskQueue loader_thread_{1};
};

}  // namespace kernelwire
