#include "server/app/flags.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "server/app/host.h"
#include "server/app/memory_budget.h"
#include "server/device/cpu/cpu_device.h"
#include "server/device/cuda/cuda_device.h"
#include "server/plan/lowering/lowering_table.h"

namespace {
constexpr kernelwire::Limits kDefaults;
}

ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "HOST:PORT to serve on; port 0 picks one");
ABSL_FLAG(std::string, device, "auto", "auto, cpu, cuda or cuda:N");
ABSL_FLAG(std::string, route, "", "this replica's name in leases; empty is the host's name");

ABSL_FLAG(std::string, tls_cert, "", "PEM file with the server's certificate chain; turns TLS on");
ABSL_FLAG(std::string, tls_key, "", "PEM file with its private key");
ABSL_FLAG(std::string, tls_client_ca, "",
          "PEM file with the authorities of clients' certificates; turns mutual TLS on");
ABSL_FLAG(std::string, token_file, "", "file of bearer tokens, as lines of TENANT TOKEN");
ABSL_FLAG(bool, allow_insecure_remote, false,
          "listen beyond loopback, although nobody is authenticated");

ABSL_FLAG(std::string, metrics_listen, "",
          "HOST:PORT for /metrics, /readyz and /livez over plain HTTP; empty for none");
ABSL_FLAG(absl::LogSeverity, log_level, absl::LogSeverity::kInfo, "info, warning or error");

ABSL_FLAG(int64_t, streams, 8, "calls that can run on the device at once");
ABSL_FLAG(int64_t, threads, 0, "threads that one CPU kernel may use; 0 is one per core");
ABSL_FLAG(int64_t, rpc_threads, 0,
          "the most threads that serve gRPC; 0 is one per two cores, up to 8");
ABSL_FLAG(int64_t, compile_threads, 4, "threads that validate and plan graphs");
ABSL_FLAG(int64_t, copy_threads, 0,
          "threads for large copies and long plans; 0 is one more than --streams");
ABSL_FLAG(int64_t, spin_us, 2000,
          "how long a GPU server polls for a next request before it sleeps");
ABSL_FLAG(int64_t, lease_grace_seconds, 20, "how long open leases go on working at shutdown");
ABSL_FLAG(int64_t, drain_seconds, 30, "how long admitted calls get to finish after that");
ABSL_FLAG(int64_t, watchdog_seconds, 60,
          "how long a call may be overdue before the device counts as hung; 0 is for ever");

ABSL_FLAG(std::string, model_dir, "", "a folder of saved models to serve, or one saved model");
ABSL_FLAG(std::vector<std::string>, model_admins, {},
          "tenants that may load and unload the models in --model_dir; * is every caller");
ABSL_FLAG(std::string, gateway_model, "",
          "the model that an OpenAI gateway gets; empty is the only language model");
ABSL_FLAG(int64_t, cache_reserve_percent, kernelwire::ModelLoader::Options().cache_reserve_percent,
          "of the memory for resident tensors, what saved models' KV caches leave to other uses");
ABSL_FLAG(bool, speculation, true, "let generation check tokens that it guesses from the text");
ABSL_FLAG(bool, batching, true, "run the waiting calls to a saved model as one launch");
ABSL_FLAG(int64_t, max_batch_launches, kernelwire::ModelLoader::Options().max_batch_launches,
          "launches of one model for one tenant that run at once, before calls wait to be batched");

ABSL_FLAG(bool, fusion, true, "let the planner fuse operations");
ABSL_FLAG(bool, replay, true, "capture calls that repeat as CUDA graphs, and replay those");
ABSL_FLAG(int64_t, replay_cache_entries, kernelwire::StreamPool::Options().replay_cache_entries,
          "CUDA graphs that each stream keeps; a long one counts once more for every 64 kernels");
ABSL_FLAG(std::vector<std::string>, disable_kernels, {},
          "kernels that the planner must not choose, as explain names them");
ABSL_FLAG(bool, exact_allocations, false,
          "for memory checkers: give each tensor and workspace an allocation of its own; slow");

ABSL_FLAG(int64_t, max_memory_bytes, 0,
          "device memory for resident tensors and scratch; 0 is 90% of a GPU's, or fits the host");
ABSL_FLAG(int64_t, max_staging_bytes, 0, "pinned host memory for a GPU's copies; 0 fits the host");
ABSL_FLAG(int64_t, max_message_bytes, 0, "size of a request or a reply; 0 fits the host");
ABSL_FLAG(int64_t, max_message_fields, kDefaults.max_message_fields, "fields in a request");
ABSL_FLAG(int64_t, max_call_operations, kDefaults.max_call_operations,
          "operations of one call, estimated from its sizes");
ABSL_FLAG(int64_t, max_call_bytes, kDefaults.max_call_bytes,
          "bytes that the ops of one call read and write, estimated from its sizes");
ABSL_FLAG(int64_t, tenant_share_percent, 0,
          "what one tenant may take of the calls, streams, leases, memory and threads; 0 is 50 "
          "where clients are authenticated, and else 100");
ABSL_FLAG(int64_t, max_open_streams, kDefaults.max_open_streams,
          "streaming RPCs that are open, and as many health watches");
ABSL_FLAG(int64_t, max_inflight_calls, kDefaults.max_inflight_calls, "calls in progress");
ABSL_FLAG(int64_t, max_inflight_bytes, 0,
          "bytes in the requests and replies of the calls in progress; 0 fits the host");
ABSL_FLAG(int64_t, max_nodes, kDefaults.max_nodes, "nodes in a graph");
ABSL_FLAG(int64_t, max_tensors, kDefaults.max_tensors, "tensors in a graph");
ABSL_FLAG(int64_t, max_outputs, kDefaults.max_outputs, "outputs of a graph");
ABSL_FLAG(int64_t, max_graphs, kDefaults.max_graphs, "graph ids that are remembered");
ABSL_FLAG(int64_t, plan_cache_entries, kDefaults.plan_cache_entries, "plans that are kept");
ABSL_FLAG(int64_t, plan_cache_bytes, 0,
          "host memory for cached plans, and as much again for remembered graphs; 0 fits the host");
ABSL_FLAG(int64_t, max_leases, kDefaults.max_leases, "open leases");
ABSL_FLAG(int64_t, lease_ttl_ms, kDefaults.lease_ttl_ms, "life of a lease that asks for none");
ABSL_FLAG(int64_t, max_lease_ttl_ms, kDefaults.max_lease_ttl_ms, "longest life of a lease");
ABSL_FLAG(int64_t, max_resident_tensors, kDefaults.max_resident_tensors, "resident tensors");
ABSL_FLAG(int64_t, max_bound_plans, kDefaults.max_bound_plans, "bound plans");
ABSL_FLAG(int64_t, max_bound_plan_bytes, 0,
          "host memory that bound plans keep, and as much again for the plans that streams keep; "
          "0 fits the host");
ABSL_FLAG(int64_t, max_resident_bytes, 0,
          "device memory for resident tensors; 0 is 95% of --max_memory_bytes");
ABSL_FLAG(
    int64_t, max_tenant_resident_bytes, 0,
    "device memory for one tenant's resident tensors; 0 is its share of --max_resident_bytes");

namespace kernelwire {
namespace {

constexpr int64_t kMaxThreads = 1024;

int64_t IntFlag(std::string_view name) {
  return absl::FindCommandLineFlag(name)->TryGet<int64_t>().value_or(0);
}

absl::Status CheckRange(std::string_view name, int64_t min, int64_t max) {
  if (IntFlag(name) >= min && IntFlag(name) <= max) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("--%s is %d; expected %d to %d", name, IntFlag(name), min, max));
}

// For a flag whose range has been checked.
int SmallFlag(const absl::Flag<int64_t>& flag) { return static_cast<int>(absl::GetFlag(flag)); }

absl::StatusOr<Address> AddressFlag(const absl::Flag<std::string>& flag) {
  if (std::optional<Address> address = Address::Parse(absl::GetFlag(flag)))
    return *std::move(address);
  return absl::InvalidArgumentError(
      absl::StrFormat("--%s is '%s'; expected HOST:PORT, such as 127.0.0.1:50051",
                      absl::GetFlagReflectionHandle(flag).Name(), absl::GetFlag(flag)));
}

Access::Options AccessOptionsFromFlags() {
  return {.tls_cert = absl::GetFlag(FLAGS_tls_cert),
          .tls_key = absl::GetFlag(FLAGS_tls_key),
          .tls_client_ca = absl::GetFlag(FLAGS_tls_client_ca),
          .token_file = absl::GetFlag(FLAGS_token_file)};
}

MemoryBudget BudgetFromFlags(const DeviceInfo& device) {
  return WithDefaults({.max_memory_bytes = absl::GetFlag(FLAGS_max_memory_bytes),
                       .max_staging_bytes = absl::GetFlag(FLAGS_max_staging_bytes),
                       .max_message_bytes = absl::GetFlag(FLAGS_max_message_bytes),
                       .max_inflight_bytes = absl::GetFlag(FLAGS_max_inflight_bytes),
                       .max_bound_plan_bytes = absl::GetFlag(FLAGS_max_bound_plan_bytes),
                       .plan_cache_bytes = absl::GetFlag(FLAGS_plan_cache_bytes)},
                      ThisHost().memory_bytes, device);
}

// The rest is for workspaces, so that calls still run when resident tensors are at their limit.
int64_t ResidentPartOf(const MemoryBudget& budget) { return budget.max_memory_bytes * 95 / 100; }

Limits LimitsFromFlags(const MemoryBudget& budget) {
  Limits limits;
  for (const LimitFlag& flag : kLimitFlags) limits.*flag.limit = IntFlag(flag.name);
  limits.max_message_bytes = budget.max_message_bytes;
  limits.max_inflight_bytes = budget.max_inflight_bytes;
  limits.max_bound_plan_bytes = budget.max_bound_plan_bytes;
  limits.plan_cache_bytes = budget.plan_cache_bytes;
  if (limits.tenant_share_percent == 0) {
    limits.tenant_share_percent = AccessOptionsFromFlags().authenticates() ? 50 : 100;
  }
  if (limits.max_resident_bytes == 0) limits.max_resident_bytes = ResidentPartOf(budget);
  if (limits.max_tenant_resident_bytes == 0) {
    limits.max_tenant_resident_bytes = limits.TenantShareOf(limits.max_resident_bytes);
  }
  return limits;
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

absl::Status ParseFlags(int argc, char** argv) {
  absl::SetProgramUsageMessage("serves graphs of attention, matmul and the ops around them");
  absl::SetFlagsUsageConfig({
      .contains_help_flags = [](std::string_view file) { return file.ends_with("app/flags.cc"); },
      .version_string = [] { return "kernelwire-server " KERNELWIRE_VERSION "\n"; },
  });
  if (const std::vector<char*> rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    return absl::InvalidArgumentError(absl::StrFormat("'%s' is not a flag; try --help", rest[1]));
  }
  for (const char* name : {"streams", "compile_threads", "max_batch_launches"}) {
    ABSL_RETURN_IF_ERROR(CheckRange(name, 1, kMaxThreads));
  }
  ABSL_RETURN_IF_ERROR(CheckRange("threads", 0, kMaxThreads));
  ABSL_RETURN_IF_ERROR(CheckRange("copy_threads", 0, kMaxThreads));
  ABSL_RETURN_IF_ERROR(CheckRange("rpc_threads", 0, kMaxThreads));
  ABSL_RETURN_IF_ERROR(CheckRange("replay_cache_entries", 1, kMaxLimit));
  ABSL_RETURN_IF_ERROR(CheckRange("cache_reserve_percent", 1, 99));
  ABSL_RETURN_IF_ERROR(CheckRange("spin_us", 0, 10'000'000));
  for (const char* name : {"lease_grace_seconds", "drain_seconds", "watchdog_seconds"}) {
    ABSL_RETURN_IF_ERROR(CheckRange(name, 0, 86'400));
  }
  ABSL_RETURN_IF_ERROR(CheckRange("max_memory_bytes", 0, kMaxLimit));
  ABSL_RETURN_IF_ERROR(CheckRange("max_staging_bytes", 0, kMaxLimit));
  for (const LimitFlag& flag : kLimitFlags) {
    ABSL_RETURN_IF_ERROR(CheckRange(flag.name, flag.min, flag.max));
  }
  return absl::OkStatus();
}

absl::LogSeverity LogLevelFromFlags() { return absl::GetFlag(FLAGS_log_level); }

absl::StatusOr<std::optional<Address>> MetricsAddressFromFlags() {
  if (absl::GetFlag(FLAGS_metrics_listen).empty()) return std::nullopt;
  return AddressFlag(FLAGS_metrics_listen);
}

absl::StatusOr<Server::Options> ServerOptionsFromFlags() {
  Server::Options options{.access = AccessOptionsFromFlags(),
                          .threads = SmallFlag(FLAGS_rpc_threads),
                          .spin = std::chrono::microseconds(absl::GetFlag(FLAGS_spin_us)),
                          .gateway_model = absl::GetFlag(FLAGS_gateway_model)};
  if (options.threads == 0) options.threads = std::clamp(ThisHost().cores / 2, 1, 8);
  ABSL_ASSIGN_OR_RETURN(options.address, AddressFlag(FLAGS_listen));
  if (options.address.IsLoopback()) return options;
  if (!options.access.authenticates() && !absl::GetFlag(FLAGS_allow_insecure_remote)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--listen=%s is beyond loopback, where anyone who reaches the port can use the server; add "
        "--token_file or --tls_client_ca, or --allow_insecure_remote to accept that",
        options.address.ToString()));
  }
  if (!options.access.token_file.empty() && options.access.tls_cert.empty()) {
    LOG(WARNING) << "without --tls_cert, tokens cross the network unencrypted";
  }
  return options;
}

absl::StatusOr<std::unique_ptr<Device>> OpenDeviceFromFlags() {
  const std::string device = absl::GetFlag(FLAGS_device);
  if (device == "auto") {
    const absl::Status gpu = DescribeCudaDevice(0).status();
    if (gpu.ok()) return OpenCudaDevice(0);
    LOG(INFO) << "using the CPU: " << gpu.message();
  }
  if (device == "auto" || device == "cpu") {
    const int threads = SmallFlag(FLAGS_threads);
    return OpenCpuDevice(threads > 0 ? threads : ThisHost().cores);
  }
  int ordinal = 0;
  if (std::string_view rest = device; device == "cuda" || (absl::ConsumePrefix(&rest, "cuda:") &&
                                                           absl::SimpleAtoi(rest, &ordinal))) {
    return OpenCudaDevice(ordinal);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("--device is '%s'; expected auto, cpu, cuda or cuda:N", device));
}

absl::StatusOr<Engine::Options> EngineOptionsFromFlags(const DeviceInfo& device) {
  const MemoryBudget budget = BudgetFromFlags(device);
  const Limits limits = LimitsFromFlags(budget);
  Engine::Options options{
      .limits = limits,
      .pool = {.slots = SmallFlag(FLAGS_streams),
               .max_memory_bytes = budget.max_memory_bytes,
               // Saved models' weights count here too, though they are no tenant's.
               .max_resident_bytes = std::max(limits.max_resident_bytes, ResidentPartOf(budget)),
               .max_staging_bytes = budget.max_staging_bytes,
               .exact_allocations = absl::GetFlag(FLAGS_exact_allocations),
               .replay_cache_entries =
                   absl::GetFlag(FLAGS_replay) ? absl::GetFlag(FLAGS_replay_cache_entries) : 0},
      .plan = {.fuse = absl::GetFlag(FLAGS_fusion),
               .disabled_kernels = absl::GetFlag(FLAGS_disable_kernels)},
      .compile_threads = SmallFlag(FLAGS_compile_threads),
      .copy_threads = SmallFlag(FLAGS_copy_threads),
      .model_dir = absl::GetFlag(FLAGS_model_dir),
      .model_admins = absl::GetFlag(FLAGS_model_admins),
      .models = {.batching = absl::GetFlag(FLAGS_batching),
                 .max_batch_launches = absl::GetFlag(FLAGS_max_batch_launches),
                 .cache_reserve_percent = absl::GetFlag(FLAGS_cache_reserve_percent)},
      .speculation = absl::GetFlag(FLAGS_speculation),
      .watchdog = std::chrono::seconds(absl::GetFlag(FLAGS_watchdog_seconds)),
      .version = KERNELWIRE_VERSION,
      .route = absl::GetFlag(FLAGS_route),
  };
  // A launch can block behind a long kernel, and then no other slot should wait for its thread.
  if (options.copy_threads == 0) options.copy_threads = options.pool.slots + 1;
  if (options.route.empty()) options.route = HostName();

  // Either device's names, so that one command line suits --device=auto on every host.
  std::vector<std::string_view> known = KernelNames(DeviceKind::kCpu);
  for (const std::string_view kernel : KernelNames(DeviceKind::kCuda)) known.push_back(kernel);
  for (const std::string& kernel : options.plan.disabled_kernels) {
    if (std::ranges::count(known, kernel) > 0) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("--disable_kernels names '%s'; this device's kernels are %s", kernel,
                        absl::StrJoin(KernelNames(device.kind), ", ")));
  }
  return options;
}

ShutdownTimes ShutdownTimesFromFlags() {
  return {.lease_grace = std::chrono::seconds(absl::GetFlag(FLAGS_lease_grace_seconds)),
          .drain = std::chrono::seconds(absl::GetFlag(FLAGS_drain_seconds))};
}

}  // namespace kernelwire
