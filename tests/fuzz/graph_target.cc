#include <functional>
#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"
#include "server/device/cpu/cpu_device.h"
#include "server/device/named_devices.h"
#include "server/engine/engine.h"
#include "server/engine/tensors/upload.h"
#include "server/plan/plan.h"
#include "tests/fuzz/graph_mutator.h"
#include "tests/fuzz/graph_seeds.h"
#include "tests/fuzz/target.h"
#include "tests/fuzz/trial.h"

namespace kernelwire::fuzz {
namespace {

// An engine on the CPU device.
class LocalService final : public Service {
 public:
  LocalService() {
    Engine::Options options;
    // So that a graph is planned whenever it comes, and counts the same for coverage.
    options.limits.plan_cache_entries = options.limits.max_graphs = 1;
    options.pool = {.slots = 1,
                    .max_memory_bytes = 64 << 20,
                    .max_staging_bytes = 64 << 20,
                    .exact_allocations = true};
    engine_ = Engine::Create(*device_, std::move(options)).value();
  }

  absl::StatusOr<v1::CompileResponse> Call(const v1::CompileRequest& request) override {
    return Await<absl::StatusOr<v1::CompileResponse>>(
        [&](auto done) { engine_->Compile({}, request, std::move(done)); });
  }
  absl::StatusOr<v1::OpenLeaseResponse> Call(const v1::OpenLeaseRequest& request) override {
    return engine_->OpenLease({}, request);
  }
  absl::StatusOr<v1::UploadResponse> Call(const v1::UploadRequest& request) override {
    Upload upload(engine_->tensors(), {});
    return upload.Finish(
        Await<absl::Status>([&](auto done) { upload.Append(request, std::move(done)); }));
  }
  absl::StatusOr<v1::BindResponse> Call(const v1::BindRequest& request) override {
    return Await<absl::StatusOr<v1::BindResponse>>(
        [&](auto done) { engine_->Bind({}, request, std::move(done)); });
  }
  absl::StatusOr<v1::ExecuteResponse> Call(const v1::ExecuteRequest& request) override {
    return Await<absl::StatusOr<v1::ExecuteResponse>>(
        [&](auto done) { engine_->Execute({}, request, std::move(done)); });
  }
  absl::StatusOr<v1::CloseLeaseResponse> Call(const v1::CloseLeaseRequest& request) override {
    return engine_->tensors().leases().Close({}, request);
  }

 private:
  template <typename Result, typename Start>
  Result Await(Start start) {
    std::promise<Result> promise;
    std::future<Result> future = promise.get_future();
    start([promise = std::move(promise)](Result result) mutable {
      promise.set_value(std::move(result));
    });
    return future.get();
  }

  const std::unique_ptr<Device> device_ = OpenCpuDevice(1);
  std::unique_ptr<Engine> engine_;
};

// Nothing can run on it here, but its lowerings and fusions do their arithmetic.
absl::Status PlanForHopper(const v1::Graph& proto) {
  const absl::StatusOr<Graph> graph = Graph::Create(proto);
  if (!graph.ok()) return absl::OkStatus();
  const absl::Status status = Plan::Compile(*graph, H100()).status();
  return FaultsOf(status).empty() ? status : absl::OkStatus();
}

absl::StatusOr<bool> RunGraph(std::string_view input) {
  static absl::NoDestructor<LocalService> service;
  v1::Graph graph;
  if (!graph.ParseFromString(input)) return false;
  ABSL_RETURN_IF_ERROR(PlanForHopper(graph));
  // The graph's name chooses the call, so that a mutation can change either alone.
  Random random(std::hash<std::string>()(graph.name()));
  ABSL_ASSIGN_OR_RETURN(const Outcome outcome, RunTrial(*service, graph, random));
  return !outcome.kernels.empty();
}

std::string MutateGraphBytes(std::string input, Random& random) {
  v1::Graph graph;
  if (!graph.ParseFromString(input)) graph.Clear();
  if (!random.OneIn(4)) MutateGraph(graph, random);
  if (random.OneIn(2)) graph.set_name(absl::StrCat(random.Bits()));
  return graph.SerializeAsString();
}

}  // namespace

Target GraphTarget() {
  Target target = {.mutate = MutateGraphBytes, .run = RunGraph};
  for (const auto& graphs : {OpSeeds(), LayerSeeds()}) {
    for (const v1::Graph& graph : graphs) target.seeds.push_back(graph.SerializeAsString());
  }
  return target;
}

}  // namespace kernelwire::fuzz
