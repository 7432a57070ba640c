#include "nlohmann/json.hpp"

#include <string>
#include <utility>

#include "client/cli/load/results.h"

namespace kernelwire::cli::load {
namespace {

using Json = nlohmann::ordered_json;

Json InMilliseconds(const Histogram& times) {
  if (times.empty()) return nullptr;
  const auto ms = [](Seconds time) { return time.count() * 1e3; };
  return {{"mean", ms(times.mean())},          {"p50", ms(times.Quantile(0.5))},
          {"p90", ms(times.Quantile(0.9))},    {"p99", ms(times.Quantile(0.99))},
          {"p999", ms(times.Quantile(0.999))}, {"max", ms(times.max())}};
}

void AddFigures(const Results& results, const StepResult& step, const Tally& tally, Json& json) {
  json["sent_per_second"] = step.PerSecond(tally.sends);
  json["good_per_second"] = step.PerSecond(tally.good_answers);
  json["latency_ms"] = InMilliseconds(tally.latency);
  json["send_lag_ms"] = InMilliseconds(tally.send_lag);
  json["calls"] = tally.calls();
  json["ok"] = tally.ok;
  if (results.generates) {
    json["output_tokens_per_second"] = step.PerSecond(tally.output_tokens);
    json["first_token_ms"] = InMilliseconds(tally.first_token);
    json["between_tokens_ms"] = InMilliseconds(tally.between_tokens);
    json["per_token_ms"] = InMilliseconds(tally.per_token);
    json["prompt_tokens"] = tally.prompt_tokens;
    json["cached_tokens"] = tally.cached_tokens;
  } else {
    json["checked"] = tally.checked;
    json["wrong"] = tally.failed_with(kWrongAnswer);
  }
  Json& by_code = json["failures"] = Json::object();
  for (const auto& [code, failures] : tally.failures) {
    by_code[code] = {{"count", failures.count}, {"first_message", failures.first_message}};
  }
}

}  // namespace

std::string ToJson(const Results& results) {
  Json json = {{"title", results.title},     {"server", results.server},
               {"device", results.device},   {"connections", results.connections},
               {"streams", results.streams}, {"stopped_because", nullptr},
               {"steps", Json::array()}};
  if (!results.stopped_because.empty()) json["stopped_because"] = results.stopped_because;
  for (const StepResult& step : results.steps) {
    Json entry =
        step.rate > 0 ? Json{{"rate", step.rate}} : Json{{"concurrency", step.concurrency}};
    entry["seconds"] = step.measured.count();
    entry["generator_cores"] = step.generator_cores;
    AddFigures(results, step, step.total, entry);
    for (size_t i = 0; i < results.workloads.size(); ++i) {
      Json workload = {{"name", results.workloads[i]}};
      AddFigures(results, step, step.by_workload[i], workload);
      entry["workloads"].push_back(std::move(workload));
    }
    json["steps"].push_back(std::move(entry));
  }
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

}  // namespace kernelwire::cli::load
