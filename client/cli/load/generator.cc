#include "client/cli/load/generator.h"

#include <sys/prctl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"

namespace kernelwire::cli::load {
namespace {

// Bounds the memory that an open loop takes when the server stops answering.
constexpr int64_t kMaxPendingCalls = 16384;
constexpr char kFellBehind[] = "the generator was more than --timeout behind its schedule";

std::mt19937_64 NewRandom(const Step& step, int index, int purpose) {
  std::seed_seq seeds{step.options.seed, int64_t{index}, int64_t{purpose}};
  return std::mt19937_64(seeds);
}

std::discrete_distribution<size_t> MixOf(std::span<const Workload> workloads) {
  std::vector<double> weights;
  for (const Workload& workload : workloads) weights.push_back(workload.weight);
  return {weights.begin(), weights.end()};
}

}  // namespace

Generator::Generator(const Step& step, int index, Channel channel)
    : step_(step),
      index_(index),
      random_(NewRandom(step, index, 0)),
      mix_(MixOf(step.workloads)),
      next_variants_(step.workloads.size(), index),
      tallies_(step.workloads.size()),
      sender_(NewSender(channel)),
      starter_([this] {
        step_.rate > 0 ? RunOpenLoop() : StartClosedLoop();
        is_starting_calls_ = false;
      }) {}

void Generator::Stop() {
  stopped_.Notify();
  sender_->Close();
}

Generator::Progress Generator::progress() const {
  const absl::MutexLock lock(mutex_);
  return progress_;
}

std::vector<Tally> Generator::tallies() const {
  const absl::MutexLock lock(mutex_);
  return tallies_;
}

std::unique_ptr<Sender> Generator::NewSender(Channel channel) {
  const Sender::Done done = std::bind_front(&Generator::Receive, this);
  if (const auto& prompts = step_.workloads[0].prompts) {
    return NewGenerateSender(channel, *prompts, std::bind_front(&Generator::ReceiveTokens, this),
                             done);
  }
  const int streams = step_.options.streams;
  return streams == 0 ? NewUnarySender(channel, done) : NewStreamSender(channel, streams, done);
}

void Generator::StartClosedLoop() {
  for (int caller = index_; caller < step_.concurrency; caller += step_.options.connections) {
    Send(Clock::now());
  }
}

// The schedule depends on nothing that happens, so a slow server or a slow generator shows as
// latency. This thread keeps it, because a wait on a completion queue is only exact to 1 ms.
void Generator::RunOpenLoop() {
  prctl(PR_SET_TIMERSLACK, 1);
  const Options& options = step_.options;
  std::mt19937_64 random = NewRandom(step_, index_, 1);
  std::exponential_distribution<double> poisson_gap;

  // Counted in the mean gaps of the whole step, so that rounding does not add up.
  double place = options.even_arrivals ? index_ : poisson_gap(random) * options.connections;
  for (;; place += (options.even_arrivals ? 1 : poisson_gap(random)) * options.connections) {
    const Clock::time_point planned =
        step_.start + std::chrono::round<Clock::duration>(Seconds(place / step_.rate));
    if (planned >= step_.end) return;
    if (WaitUntilDue(planned)) {
      Send(planned);
    } else if (stopped_.HasBeenNotified() || Clock::now() > step_.end + step_.timeout) {
      return CountBacklogAsNotSent(planned);
    } else if (IsMeasured(planned)) {
      const absl::MutexLock lock(mutex_);
      tallies_[mix_(random_)].AddFailures(kNotSent, kFellBehind);
    }
  }
}

bool Generator::WaitUntilDue(Clock::time_point planned) {
  while (!stopped_.HasBeenNotified()) {
    const Clock::time_point now = Clock::now();
    if (now > planned + step_.timeout) return false;
    if (now >= planned && pending_ < kMaxPendingCalls) return true;
    stopped_.WaitForNotificationWithTimeout(now < planned ? absl::FromChrono(planned - now)
                                                          : absl::Milliseconds(1));
  }
  return false;
}

void Generator::CountBacklogAsNotSent(Clock::time_point next) {
  const Seconds overdue = std::min(Clock::now(), step_.end) - std::max(next, step_.warm);
  const double calls = std::max(overdue.count(), 0.0) * step_.rate / step_.options.connections;
  const absl::MutexLock lock(mutex_);
  const std::vector<double> shares = mix_.probabilities();
  for (size_t i = 0; i < tallies_.size(); ++i) {
    tallies_[i].AddFailures(kNotSent, "the step ended with the generator behind its schedule",
                            std::llround(std::ceil(calls * shares[i])));
  }
}

void Generator::Send(Clock::time_point planned) {
  const Clock::time_point now = Clock::now();
  Call call{.planned = planned, .deadline = now + step_.timeout};
  {
    const absl::MutexLock lock(mutex_);
    call.workload = mix_(random_);
    if (step_.options.generate) {
      call.seed = random_() + step_.number;
    } else {
      const auto& variants = step_.workloads[call.workload].variants;
      call.variant = &variants[next_variants_[call.workload]++ % variants.size()];
      call.is_checked = Chance(step_.options.check_percent) && !call.variant->answer.empty();
    }
    if (Chance(step_.options.cancel_percent)) {
      // At any stage of its life, if it takes as long as the last good call.
      std::uniform_int_distribution<Clock::rep> delay(0, last_latency_.count());
      call.cancel_at = now + Clock::duration(delay(random_));
    }
    ++progress_.sent;
    Tally& tally = tallies_[call.workload];
    if (IsMeasured(now)) ++tally.sends;
    if (IsMeasured(planned)) tally.send_lag.Add(now - planned);
  }
  ++pending_;
  sender_->Send(call);
}

void Generator::Receive(const Call& call, const absl::Status& status,
                        const v1::ExecuteResponse& response) {
  const Clock::time_point now = Clock::now();
  const bool is_checked = status.ok() && call.is_checked;
  const absl::Status verdict =
      is_checked ? call.variant->answer.Check(response, step_.options.tolerance) : absl::OkStatus();
  const bool is_stopped = stopped_.HasBeenNotified();
  {
    const absl::MutexLock lock(mutex_);
    Tally& tally = tallies_[call.workload];
    if (is_checked) ++tally.checked;
    ++(status.ok() ? progress_.ok : progress_.failed);
    if (!verdict.ok()) {
      // At once, in case this process does not live to write its report.
      if (tally.failed_with(kWrongAnswer) == 0) {
        absl::FPrintF(stderr, "\nkernelwire: wrong answer to %s: %s\n",
                      step_.workloads[call.workload].name, verdict.message());
      }
      tally.AddFailures(kWrongAnswer, verdict.message());
    } else if (status.ok()) {
      last_latency_ = now - call.planned;
      if (IsMeasured(now) && !is_stopped) ++tally.good_answers;
      if (IsMeasured(call.planned)) {
        ++tally.ok;
        tally.latency.Add(last_latency_);
      }
    } else if (IsMeasured(call.planned)) {
      if (is_stopped && absl::IsCancelled(status)) {
        tally.AddFailures(kInterrupted, "the step was cut short");
      } else {
        tally.AddFailures(absl::StatusCodeToString(status.code()), status.message());
      }
    }
  }
  const Clock::time_point next = Clock::now();
  if (step_.concurrency > 0 && !is_stopped && next < step_.end) Send(next);
  --pending_;
}

void Generator::ReceiveTokens(const Call& call, const Output& before,
                              const v1::GenerateResponse& message, Clock::time_point now) {
  const bool is_first = before.tokens == 0;
  const int64_t tokens = before.tokens + message.tokens_size();
  const absl::MutexLock lock(mutex_);
  Tally& tally = tallies_[call.workload];
  progress_.tokens += message.tokens_size();
  if (IsMeasured(now) && !stopped_.HasBeenNotified()) {
    tally.output_tokens += message.tokens_size();
    if (!is_first) tally.between_tokens.Add(now - before.last_at);
  }
  if (!IsMeasured(call.planned)) return;
  if (is_first) {
    tally.first_token.Add(now - call.planned);
    tally.prompt_tokens += message.usage().prompt_tokens();
    tally.cached_tokens += message.usage().cached_tokens();
  } else if (tokens == step_.options.new_tokens) {
    tally.per_token.Add((now - before.first_at) / (tokens - 1));
  }
}

bool Generator::Chance(double percent) {
  return percent > 0 && std::bernoulli_distribution(percent / 100)(random_);
}

}  // namespace kernelwire::cli::load
