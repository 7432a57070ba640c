#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/load/results.h"

namespace kernelwire::cli::load {
namespace {

using Row = std::vector<std::string>;

// The share of the median latency from which the generator's own lateness deserves a note.
constexpr double kNotableLag = 0.25;

// With three significant digits or more, and no exponent.
std::string Figure(double value) {
  return absl::StrFormat("%.*f", value >= 100 ? 0 : value >= 10 ? 1 : value >= 1 ? 2 : 3, value);
}

std::string Milliseconds(const Histogram& times, double quantile) {
  return times.empty() ? "-" : Figure(times.Quantile(quantile).count() * 1e3);
}

Row RowOf(const std::string& label, const StepResult& step, const Tally& tally) {
  return {label,
          Figure(step.PerSecond(tally.sends)),
          Figure(step.PerSecond(tally.good_answers)),
          Milliseconds(tally.latency, 0.5),
          Milliseconds(tally.latency, 0.9),
          Milliseconds(tally.latency, 0.99),
          Milliseconds(tally.latency, 1),
          absl::StrCat(tally.calls()),
          absl::StrCat(tally.failed()),
          absl::StrCat(tally.checked),
          absl::StrCat(tally.failed_with(kWrongAnswer))};
}

Row GenerationRowOf(const std::string& label, const StepResult& step, const Tally& tally) {
  return {label,
          Figure(step.PerSecond(tally.good_answers)),
          Figure(step.PerSecond(tally.output_tokens)),
          Milliseconds(tally.first_token, 0.5),
          Milliseconds(tally.first_token, 0.99),
          Milliseconds(tally.between_tokens, 0.5),
          Milliseconds(tally.between_tokens, 0.99),
          absl::StrCat(tally.cached_tokens),
          absl::StrCat(tally.calls()),
          absl::StrCat(tally.failed())};
}

std::string Align(const std::vector<Row>& rows) {
  std::vector<int> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    absl::StrAppendFormat(&text, "%-*s", widths[0], row[0]);
    for (size_t i = 1; i < row.size(); ++i)
      absl::StrAppendFormat(&text, "  %*s", widths[i], row[i]);
    text += '\n';
  }
  return text;
}

std::string NotesOn(const StepResult& step) {
  std::string text;
  for (const auto& [code, failures] : step.total.failures) {
    const std::string_view message = failures.first_message;
    absl::StrAppendFormat(&text, "%s: %d %s (%s)\n", LevelOf(step), failures.count, code,
                          message.substr(0, message.find('\n')));
  }
  const Tally& total = step.total;
  if (total.calls() == 0) {
    absl::StrAppend(&text, LevelOf(step),
                    ": no call began in the measured time; raise --duration\n");
  }
  if (total.ok > 0 && total.send_lag.Quantile(0.5) > kNotableLag * total.latency.Quantile(0.5)) {
    absl::StrAppendFormat(&text,
                          "%s: the generator sent the median call %s ms late, which its latency "
                          "includes; it kept %.1f cores busy\n",
                          LevelOf(step), Milliseconds(total.send_lag, 0.5), step.generator_cores);
  }
  return text;
}

}  // namespace

std::string LevelOf(const StepResult& step) {
  if (step.rate > 0) return absl::StrFormat("%.9g/s", step.rate);
  return absl::StrCat(step.concurrency, step.concurrency == 1 ? " caller" : " callers");
}

std::string SetupOf(const Results& results) {
  const auto count = [](int number, std::string_view noun) {
    return absl::StrCat(number, " ", noun, number == 1 ? "" : "s");
  };
  std::string setup = absl::StrCat(results.device, ", ", count(results.connections, "connection"));
  if (results.generates) return setup;
  return absl::StrCat(
      setup, ", ",
      results.streams == 0 ? "unary calls" : count(results.streams, "stream") + " on each");
}

std::string ToTable(const Results& results) {
  std::vector<Row> rows = {{"load", "sent/s", "good/s", "p50 ms", "p90 ms", "p99 ms", "max ms",
                            "calls", "failed", "checked", "wrong"}};
  if (results.generates) {
    rows[0] = {"load",       "good/s", "tokens/s", "TTFT p50 ms", "p99 ms",
               "ITL p50 ms", "p99 ms", "cached",   "calls",       "failed"};
  }
  const auto row_of = results.generates ? GenerationRowOf : RowOf;
  std::string notes;
  for (const StepResult& step : results.steps) {
    rows.push_back(row_of(LevelOf(step), step, step.total));
    for (size_t i = 0; results.workloads.size() > 1 && i < results.workloads.size(); ++i) {
      rows.push_back(row_of("  " + results.workloads[i], step, step.by_workload[i]));
    }
    notes += NotesOn(step);
  }
  return absl::StrCat(results.title, " on ", SetupOf(results), "\n\n", Align(rows),
                      notes.empty() ? "" : "\n", notes);
}

}  // namespace kernelwire::cli::load
