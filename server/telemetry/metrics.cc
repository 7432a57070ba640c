#include "server/telemetry/metrics.h"

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"

namespace kernelwire {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

class Page {
 public:
  // Starts the family that the next series belong to.
  Page& Family(MetricType type, std::string_view name, std::string help) {
    families_.push_back({absl::StrCat("kernelwire_", name), std::move(help), type});
    return *this;
  }

  // A series of a counter or a gauge.
  void Add(int64_t value, Labels labels = {}) {
    const auto number = static_cast<double>(value);
    families_.back().metric.push_back(
        {.label = std::move(labels), .counter = {number}, .gauge = {number}});
  }

  void Add(const Histogram::Totals& totals, Labels labels = {}) {
    prometheus::ClientMetric::Histogram histogram{.sample_sum = totals.sum_ns / 1e9};
    for (size_t i = 0; i < totals.counts.size(); ++i) {
      histogram.sample_count += totals.counts[i];
      histogram.bucket.push_back(
          {histogram.sample_count, i < Histogram::kBoundsUs.size()
                                       ? Histogram::kBoundsUs[i] / 1e6
                                       : std::numeric_limits<double>::infinity()});
    }
    families_.back().metric.push_back(
        {.label = std::move(labels), .histogram = std::move(histogram)});
  }

  void Counter(std::string_view name, int64_t value, std::string help) {
    Family(MetricType::Counter, name, std::move(help)).Add(value);
  }
  void Gauge(std::string_view name, int64_t value, std::string help) {
    Family(MetricType::Gauge, name, std::move(help)).Add(value);
  }
  void Durations(std::string_view name, const Histogram& histogram, std::string help) {
    Histogram::Totals totals;
    histogram.AddTo(totals);
    Family(MetricType::Histogram, name, std::move(help)).Add(totals);
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void AddCalls(const CallRecorder& calls, Page& page) {
  struct Sums {
    std::array<int64_t, kStatusCodes> calls_by_code = {};
    Histogram::Totals latency;
  };
  std::map<Labels, Sums> methods;
  for (const Tally& tally : calls.tallies()) {
    Sums& sums = methods[{{"service", std::string(tally.method.service()->full_name())},
                          {"method", std::string(tally.method.name())}}];
    for (int code = 0; code < kStatusCodes; ++code) {
      sums.calls_by_code[code] += static_cast<int64_t>(tally.calls_by_code[code]);
    }
    tally.latency.AddTo(sums.latency);
  }

  page.Family(MetricType::Counter, "calls_total", "Calls that have ended, streamed ones included.");
  for (const auto& [method, sums] : methods) {
    for (int code = 0; code < kStatusCodes; ++code) {
      if (code != 0 && sums.calls_by_code[code] == 0) continue;
      Labels labels = method;
      labels.push_back({"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))});
      page.Add(sums.calls_by_code[code], std::move(labels));
    }
  }
  page.Family(MetricType::Histogram, "call_seconds", "From a call's arrival until its answer.");
  for (const auto& [method, sums] : methods) {
    if (sums.latency.sum_ns > 0) page.Add(sums.latency, method);
  }
}

void AddTimes(const CallTimes& times, Page& page) {
  page.Durations("queue_seconds", times.queue, "How long executions waited for a stream.");
  page.Durations("copy_seconds", times.copy, "Moving inline tensors to the device and back.");
  page.Durations("device_seconds", times.device, "Running an execution's kernels.");
}

void AddGeneration(const GenerationMetrics& metrics, Page& page) {
  page.Durations("first_token_seconds", metrics.first_token, "From a request to its first token.");
  page.Durations("between_tokens_seconds", metrics.between_tokens,
                 "From one step that gave a request tokens to the next.");
  const GenerationMetrics::Counts counts = metrics.counts();
  page.Gauge("running_requests", counts.running, "Generate requests that steps serve.");
  page.Gauge("waiting_requests", counts.waiting, "Generate requests that wait for room.");
  page.Gauge("kv_cache_tokens", counts.cache_tokens, "The size of all KV caches.");
  page.Gauge("kv_cache_used_tokens", counts.held_tokens, "The part that running requests hold.");
  page.Counter("generation_steps_total", counts.steps, "Steps of language models.");
  page.Counter("prompt_tokens_total", counts.prompt_tokens, "Tokens of prompts that began to run.");
  page.Counter("cached_tokens_total", counts.cached_tokens, "Those that the prefix cache had.");
  page.Counter("generated_tokens_total", counts.new_tokens, "Tokens that were generated.");
  page.Counter("preemptions_total", counts.preemptions, "Times a running request was set back.");
  page.Counter("proposed_tokens_total", counts.proposed_tokens, "Tokens that speculation guessed.");
  page.Counter("accepted_tokens_total", counts.accepted_tokens, "Those that were right.");
}

void AddCaches(const v1::GetServerInfoResponse& info, Page& page) {
  const v1::GetServerInfoResponse::PlanCache& cache = info.plan_cache();
  page.Gauge("plan_cache_plans", cache.plans(), "Cached plans.");
  page.Gauge("plan_cache_bytes", cache.size_bytes(), "Host memory of cached plans.");
  page.Counter("plan_cache_hits_total", cache.hits(), "Calls that found their plan compiled.");
  page.Counter("plan_cache_misses_total", cache.misses(), "Calls that did not.");
  page.Counter("plan_cache_evictions_total", cache.evictions(), "Plans dropped to make room.");

  const v1::GetServerInfoResponse::Replay& replay = info.replay();
  page.Gauge("replay_graphs", replay.graphs(), "CUDA graphs that are kept.");
  page.Counter("replay_captures_total", replay.captures(), "Calls captured as CUDA graphs.");
  page.Counter("replay_hits_total", replay.hits(), "Calls that replayed a CUDA graph.");
  page.Counter("replay_evictions_total", replay.evictions(), "CUDA graphs dropped to make room.");
}

void AddResources(const v1::GetServerInfoResponse& info, Page& page) {
  const v1::GetServerInfoResponse::StreamPool& pool = info.stream_pool();
  page.Gauge("streams", pool.slots(), "Calls that can run on the device at once.");
  page.Gauge("busy_streams", pool.busy_slots(), "Calls that are running on the device.");
  page.Gauge("queued_calls", pool.queued_calls(), "Admitted calls that are not running yet.");

  const v1::GetServerInfoResponse::Memory& memory = info.memory();
  page.Gauge("memory_reserved_bytes", memory.reserved_bytes(), "Device memory in the pool.");
  page.Gauge("memory_used_bytes", memory.used_bytes(), "The part of the pool that is in use.");
  page.Counter("system_allocations_total", memory.system_allocations(), "Times a pool has grown.");
  page.Gauge("inflight_bytes", memory.inflight_bytes(), "Requests and replies that are held.");
  page.Gauge("resident_bytes", memory.resident_bytes(), "Device memory of resident tensors.");
  page.Gauge("resident_tensors", memory.resident_tensors(), "Resident tensors.");
  page.Gauge("leases", memory.leases(), "Open leases.");

  page.Family(MetricType::Gauge, "limit", "The value of each flag that sets a limit.");
  const std::map<std::string, int64_t> limits(info.limits().begin(), info.limits().end());
  for (const auto& [flag, value] : limits) page.Add(value, {{"flag", flag}});
}

}  // namespace

std::string FormatMetrics(Engine& engine, const CallRecorder& calls, const Log& log, bool ready) {
  Page page;
  page.Gauge("ready", ready, "1 while the server takes new work.");
  page.Counter("log_lines_dropped_total", log.dropped_lines(), "Lines that stderr could not take.");
  AddCalls(calls, page);
  AddTimes(engine.executor().call_times(), page);
  AddGeneration(engine.generation_metrics(), page);
  if (const auto info = engine.GetServerInfo(Caller(), {}); info.ok()) {
    page.Family(MetricType::Gauge, "build_info", "Always 1.")
        .Add(1, {{"version", info->version()}, {"device", info->device().name()}});
    AddCaches(*info, page);
    AddResources(*info, page);
  }
  return page.Text();
}

}  // namespace kernelwire
