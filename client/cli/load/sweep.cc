#include "client/cli/load/sweep.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <deque>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/interrupts.h"
#include "client/cli/load/generator.h"
#include "formats/errors.h"

namespace kernelwire::cli::load {
namespace {

constexpr std::chrono::milliseconds kPollPeriod(20);
constexpr std::chrono::seconds kProgressPeriod(1);
// For how long calls may fail, with none succeeding, before the server is asked for a sign of life.
constexpr std::chrono::seconds kPatience(1);

// Follows a step's generators: shows their progress, and says when to stop early.
class Monitor {
 public:
  Monitor(const Step& step, client::Transport& transport, std::string label)
      : step_(step), transport_(transport), label_(std::move(label)) {}
  ~Monitor() {
    if (is_terminal_) std::fputs("\r\33[K", stderr);
  }

  absl::Status Look(const std::deque<Generator>& generators, Clock::time_point now) {
    Generator::Progress total;
    for (const Generator& generator : generators) {
      const Generator::Progress progress = generator.progress();
      total.sent += progress.sent;
      total.ok += progress.ok;
      total.failed += progress.failed;
      total.tokens += progress.tokens;
    }
    if (now >= shown_at_ + kProgressPeriod) Show(total, now);
    if (total.ok > last_.ok) {
      failing_since_.reset();
    } else if (total.failed > last_.failed && !failing_since_) {
      failing_since_ = now;
    }
    last_ = total;

    if (WasInterrupted()) return absl::CancelledError("interrupted");
    if (!failing_since_ || now < *failing_since_ + kPatience) return absl::OkStatus();
    failing_since_.reset();
    return Probe();
  }

 private:
  // Tells a server that is dead or hung from one that is only overloaded.
  absl::Status Probe() {
    const auto info = transport_.Call(&client::Stub::GetServerInfo, {}, client::Idempotence::kNone,
                                      transport_.options().connect_timeout);
    return info.ok() ? absl::OkStatus() : About("the server has stopped answering", info.status());
  }

  void Show(const Generator::Progress& total, Clock::time_point now) {
    std::string phase = absl::StrFormat("%.0f of %.0f s", Seconds(now - step_.warm).count(),
                                        Seconds(step_.end - step_.warm).count());
    if (now < step_.warm) phase = "warming up";
    if (now >= step_.end + kPollPeriod) phase = "finishing";
    const bool generates = step_.options.generate;
    const int64_t done = generates ? total.tokens : total.ok;
    absl::FPrintF(stderr, "%s%s, %s: %.0f %s/s, %d failed, %d pending%s",
                  is_terminal_ ? "\r\33[K" : "", label_, phase,
                  static_cast<double>(done - shown_done_) / Seconds(now - shown_at_).count(),
                  generates ? "tokens" : "ok", total.failed, total.sent - total.ok - total.failed,
                  is_terminal_ ? "" : "\n");
    shown_at_ = now;
    shown_done_ = done;
  }

  const Step& step_;
  client::Transport& transport_;
  const std::string label_;
  const bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  Generator::Progress last_;
  std::optional<Clock::time_point> failing_since_;
  Clock::time_point shown_at_ = step_.start;
  int64_t shown_done_ = 0;
};

absl::Status RunStep(const Step& step, std::span<const Channel> channels, std::string label,
                     StepResult& result) {
  const std::clock_t cpu_before = std::clock();
  std::deque<Generator> generators;
  for (int i = 0; i < std::ssize(channels); ++i) generators.emplace_back(step, i, channels[i]);
  const auto are_done = [&] { return std::ranges::all_of(generators, &Generator::is_done); };

  absl::Status status;
  Clock::time_point now;
  Monitor monitor(step, channels[0].transport, std::move(label));
  do {
    std::this_thread::sleep_for(kPollPeriod);
    now = Clock::now();
    status = monitor.Look(generators, now);
  } while (status.ok() && (now < step.end || !are_done()));
  now = Clock::now();
  for (Generator& generator : generators) generator.Stop();
  while (!are_done()) std::this_thread::sleep_for(kPollPeriod);

  result.measured = std::clamp(now, step.warm, step.end) - step.warm;
  result.generator_cores = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC /
                           Seconds(Clock::now() - step.start).count();
  result.by_workload.resize(step.workloads.size());
  for (const Generator& generator : generators) {
    const std::vector<Tally> tallies = generator.tallies();
    for (size_t i = 0; i < tallies.size(); ++i) result.by_workload[i].Merge(tallies[i]);
  }
  for (const Tally& tally : result.by_workload) result.total.Merge(tally);
  return status;
}

std::vector<StepResult> PlanSteps(const Options& options) {
  std::vector<StepResult> steps;
  for (const double rate : options.rates) steps.push_back({.rate = rate});
  for (const int concurrency : options.concurrencies) steps.push_back({.concurrency = concurrency});
  if (steps.empty()) {
    for (const int concurrency : {1, 4, 16, 64}) steps.push_back({.concurrency = concurrency});
  }
  return steps;
}

}  // namespace

absl::Status Sweep(const Options& options, absl::Duration timeout,
                   std::span<const Workload> workloads, std::span<const Channel> channels,
                   Results& results) {
  DeferInterrupts();
  const std::vector<StepResult> planned = PlanSteps(options);
  for (const StepResult& level : planned) {
    StepResult& result = results.steps.emplace_back(level);
    Step step{.options = options,
              .workloads = workloads,
              .timeout = absl::ToChronoNanoseconds(timeout),
              .number = static_cast<int>(results.steps.size()),
              .concurrency = level.concurrency,
              .rate = level.rate,
              .start = Clock::now()};
    step.warm = step.start + absl::ToChronoNanoseconds(options.warmup);
    step.end = step.warm + absl::ToChronoNanoseconds(options.duration);
    const std::string label =
        absl::StrCat("step ", results.steps.size(), " of ", planned.size(), ", ", LevelOf(level));
    ABSL_RETURN_IF_ERROR(RunStep(step, channels, label, result));
    if (result.total.ok == 0 && result.total.failed() > 0) {
      return absl::UnavailableError("no call succeeded at " + LevelOf(level));
    }
  }
  return absl::OkStatus();
}

}  // namespace kernelwire::cli::load
